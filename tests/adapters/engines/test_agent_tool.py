import pytest

from tests.support import python


def test_a_killed_agent_opens_one_ticket_if_its_tool_is_named_after_the_business_fact():
    pytest.importorskip("langgraph.checkpoint.sqlite")
    result = python("docs/examples/agent_tool.py")
    assert result.stdout.splitlines() == [
        "named by fact, durability sync: Opened a ticket for A17. Tickets: 1",
        "named by fact, durability exit: Opened a ticket for A17. Tickets: 1",
        "named by call-id, durability exit: Opened a ticket for A17. Tickets: 2",
    ], result.stderr
