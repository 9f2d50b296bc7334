"""Which steps must be on disk before their caller goes on.

A store keeps its writes in order, so a synced step also makes every earlier one durable.
"""

from .model import Event, Record


def must_sync(before: Record, event: Event) -> bool:
    match event.name:
        case "started":  # if it is lost, its owner's mark is refused
            return False
        case "ended_without_effect":  # if it is lost, the operation is still running
            return False
        case "completed":  # if it is lost, a mark keeps the operation from running again
            return not before.marked or _could_be_voided(before)
        case "restored":  # the journal takes no other step until the restore's synced end
            return False
        case _:
            return True


def _could_be_voided(record: Record) -> bool:
    """If the completion were lost, the lease would expire and `void` would be asked.

    It could cancel a request that the provider has only queued, after the caller was told "done".
    """
    return record.voidable and record.claim is not None and record.claim.lease_seconds is not None
