"""A provider that accepts each request at once, and commits it later from a queue."""

from recovery_evidence.recording import Found


class QueueingProvider:
    def __init__(self):
        self.queued, self.committed, self.voided = [], [], set()

    def accept(self, reference):
        self.queued.append(reference)

    def drain(self):
        """Commit what is queued and not void, and give every commit so far."""
        self.committed += [each for each in self.queued if each not in self.voided]
        self.queued = []
        return self.committed

    def void(self, held):
        self.voided.add(held.reference)
        return True

    def find(self, held):
        return Found(self.committed[0]) if self.committed else None
