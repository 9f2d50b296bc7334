"""A LangGraph agent is killed just after its tool has opened a ticket, and is then resumed.

Name the operation after the business fact, and never after the tool call's id. If the checkpoint
with the model's request was not yet saved, the model is asked again, and makes up a new id.
It needs langgraph and langgraph-checkpoint-sqlite. The model is a fake, and the help desk a file.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Annotated

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context

from recovery_evidence.recording import Found, SqliteJournal

LEASE_SECONDS = 0.2
NAMES = {
    "fact": "refund-ticket-{order}",
    "call-id": "{call_id}",  # wrong, since the model makes up a new id when it is asked again
}


def make_tool(journal, desk, name, dies):
    def find(held, order, call_id):
        return Found(f"Opened a ticket for {order}.") if order in desk.read_text().split() else None

    # A refusal, such as QuarantinedError, stops the graph, which can be resumed later. A model that
    # got it as an ordinary error would look for another way to act: see docs/guide/recipes.md.
    @tool
    @journal.once(name, intent=None, lease=LEASE_SECONDS, find=find)
    def open_refund_ticket(order: str, call_id: Annotated[str, InjectedToolCallId]) -> str:
        """Ask the help desk to refund an order."""
        with desk.open("a") as tickets:
            print(order, file=tickets)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return f"Opened a ticket for {order}."

    return open_refund_ticket


def run_agent(folder, naming, durability, dies):
    def model(state):
        if isinstance(last := state["messages"][-1], ToolMessage):
            return {"messages": [AIMessage(last.content)]}
        call = {"name": "open_refund_ticket", "args": {"order": "A17"}, "id": uuid.uuid4().hex}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    journal = SqliteJournal(folder / "journal.db")
    graph = StateGraph(MessagesState)
    graph.add_node("model", model)
    graph.add_node("tools", ToolNode([make_tool(journal, folder / "desk", NAMES[naming], dies)]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    with SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as checkpointer:
        agent = graph.compile(checkpointer=checkpointer)
        thread = {"configurable": {"thread_id": "customer-1"}}
        request = None if agent.get_state(thread).next else {"messages": ["Please refund A17."]}
        return agent.invoke(request, thread, durability=durability)["messages"][-1].content


def kill_and_resume(folder, naming, durability):
    fork = multiprocessing.get_context("fork")
    first = fork.Process(target=run_agent, args=(folder, naming, durability, True))
    first.start()
    first.join()
    if first.exitcode != -signal.SIGKILL:
        sys.exit("the agent was not killed")
    time.sleep(LEASE_SECONDS)
    reply = run_agent(folder, naming, durability, dies=False)
    tickets = len((folder / "desk").read_text().split())
    print(f"named by {naming}, durability {durability}: {reply} Tickets: {tickets}", flush=True)


if __name__ == "__main__":
    # "sync" saves the model's request before the tool runs, and "exit" does not.
    for case in (("fact", "sync"), ("fact", "exit"), ("call-id", "exit")):
        with tempfile.TemporaryDirectory() as scratch, tracing_context(enabled=False):
            kill_and_resume(Path(scratch), *case)
