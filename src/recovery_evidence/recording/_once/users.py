"""Which function has used a name in this process, so that a name which two share is noticed.

Nothing of this is stored. A function may be renamed or moved, and must still get its results.
"""

from collections import OrderedDict

from ..._bounds import MAX_REMEMBERED_NAMES
from .._recorder import logger

# The function's label, by the journal's location and the operation's name. The oldest comes first.
_users: OrderedDict[tuple[str, str], str] = OrderedDict()


def note_run(location: str, name: str, function: str) -> None:
    _users[location, name] = function
    if len(_users) > MAX_REMEMBERED_NAMES:
        _users.popitem(last=False)


def note_replay(location: str, name: str, function: str) -> None:
    """If another process completed the name, the first function to replay it here counts."""
    earlier = _users.get((location, name))
    if earlier is None:
        note_run(location, name, function)
    elif earlier != function:
        logger.warning(
            "operation %r was completed for %s, so %s did not run; "
            "if they do different work, give each a name of its own",
            name,
            earlier,
            function,
        )
