import re

import pytest


@pytest.fixture
def order(request):
    """A name of the test's own, in a journal that its module shares."""
    return re.sub(r"\W+", "-", request.node.name)
