"""The explorer's journal. It holds rows, as a SQL store does, so each release decodes its own."""

import collections
from functools import cache

from tests.search import releases

CURRENT, RELEASED = range(2)


class Journal:
    """Every row that was ever written, each known by its index. Index 0 is an unknown name."""

    def __init__(self, is_mixed):
        self.releases = [releases.current(), *([releases.released()] if is_mixed else [])]
        self.indexes = {None: 0}
        self.decoded = [[release.decode(None)] for release in self.releases]
        self.records = self.decoded[CURRENT]
        self.unreadable = set()  # the rows that some release takes for damaged
        self.transitions = collections.defaultdict(set)  # event names, for each pair of states
        self.events = collections.defaultdict(set)  # event names, for each pair of indexes
        self.step, self.ask = cache(self.step), cache(self.ask)

    def ask(self, index, release, name, *arguments):
        if self.fails_closed(index, release):
            return None
        return getattr(self.releases[release], name)(self.decoded[release][index], *arguments)

    def fails_closed(self, index, release):
        return release == RELEASED and index in self.unreadable

    def step(self, index, release, name, *arguments):
        """None for a refusal. Otherwise the next row, and if it was written, whether synced."""
        if self.fails_closed(index, release):
            return None
        writer, before = self.releases[release], self.decoded[release][index]
        try:
            after, event = getattr(writer, name)(before, *arguments)
        except writer.refusals:
            return None
        if event is None:
            return index, None
        if after.state is not before.state and release == CURRENT:
            self.transitions[before.state, after.state].add(event.name)
        stored = self.store(writer.encode(after), after)
        self.events[index, stored].add(event.name + " by 0.2.0" * release)
        # A restore shuts the journal until a synced write of its own.
        return stored, name == "restore" or writer.syncing.must_sync(before, event)

    def store(self, row, record):
        if row not in self.indexes:
            self.indexes[row] = len(self.records)
            for reader, decoded in zip(self.releases, self.decoded, strict=True):
                try:
                    decoded.append(reader.decode(row))
                except reader.rows.DAMAGE:
                    self.unreadable.add(self.indexes[row])
                    decoded.append(record)
        return self.indexes[row]
