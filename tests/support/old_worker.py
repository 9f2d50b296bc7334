"""The SQL of a worker that knows only format 1."""

# What release 0.1 runs: its three inline steps, and the write of any other.
OLD_START = """INSERT INTO operations (
    revision, state, attempt, marked, happened, started_at, name, token, scope, intent, host, pid
) SELECT 1, 'running', 1, 0, 0, 1e9, :name, 7, NULL, NULL, 'old', 1
WHERE (SELECT restored FROM journal) = 0 ON CONFLICT DO NOTHING"""
OLD_MARK = """UPDATE operations SET revision = 2, marked = 1, marked_at = 1e9 + 1
WHERE name = :name AND token = 7 AND revision = 1"""
OLD_COMPLETE = """UPDATE operations
SET revision = 3, state = 'completed', happened = 1, completed_at = 1e9 + 2
WHERE name = :name AND token = 7 AND revision = 2"""
OLD_PUT = """REPLACE INTO operations
VALUES (:name, 9, 'ready', 1, NULL, NULL, 7, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL)"""
OLD_FETCH = "SELECT * FROM journal LEFT JOIN operations ON name = :name"  # it wants one row
OLD_RELEASE = "UPDATE journal SET restored = 0"
