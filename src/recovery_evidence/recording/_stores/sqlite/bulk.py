"""The SQL that works on many operations at once: to list, prune and move them."""

_PAGE = "SELECT * FROM operations WHERE name >= :start AND {} ORDER BY name"
PAGE = _PAGE.format("(:state IS NULL OR state = :state)")
PAGE_UNFINISHED = _PAGE.format("state = :state AND state != 'completed'")

# Format 1 and inline steps leave a row's owner and times to its events, which pruning drops.
_EVENTS = "FROM events WHERE events.name = operations.name"
_CHANGED_AT = f"""coalesce(
    changed_at, completed_at, (SELECT at {_EVENTS} ORDER BY revision DESC LIMIT 1))"""
_CLAIM = f"{_EVENTS} AND events.token = operations.token ORDER BY revision LIMIT 1"
_DUE = f"""name > :after AND name <= :last AND state = 'completed' AND (:forget OR revision > 0)
    AND {_CHANGED_AT} < :before"""

BATCH_END = """SELECT max(name) FROM (
    SELECT name FROM operations WHERE name > :after ORDER BY name LIMIT :rows)"""
# Format 1 has no column `changed_at`, so this read adds an empty one. In later formats the real
# column comes first, and is the one that is used.
ANY_DUE = f"""SELECT 1 FROM (SELECT *, NULL AS changed_at FROM operations) AS operations
    WHERE {_DUE} LIMIT 1"""
FORGET = f"DELETE FROM operations WHERE {_DUE}"
EMPTY = f"""UPDATE operations SET
        revision = 0, step = random() & {2**63 - 1}, receipt = NULL, evidence = NULL,
        changed_at = {_CHANGED_AT},
        claimed_at = coalesce(claimed_at, started_at, (SELECT at {_CLAIM})),
        owner_host = coalesce(owner_host, host, (SELECT events.host {_CLAIM})),
        owner_pid = coalesce(owner_pid, pid, (SELECT events.pid {_CLAIM})),
        host = NULL, pid = NULL, started_at = NULL, marked_at = NULL, completed_at = NULL
    WHERE {_DUE}"""
DROP_LOOSE_EVENTS = """DELETE FROM events WHERE name > :after AND name <= :last AND NOT EXISTS (
    SELECT 1 FROM operations WHERE operations.name = events.name AND operations.revision > 0)"""

FETCH_STANDING = "SELECT *, (SELECT max(name) FROM operations) AS last_name FROM journal"
SET_COPY_ID = "UPDATE journal SET copy_id = ?"
