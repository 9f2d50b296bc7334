"""Never run. Both checkers must need every ignore below, and report nothing else."""

from typing import assert_type

import httpx
from playwright import async_api, sync_api

from recovery_evidence import Outcome
from recovery_evidence.adapters import playwright, process
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import Attempt, Mark, OperationState, SqliteJournal, manual

journal = SqliteJournal("payments.db", describe=str)
operation = journal.operation("a")
watcher = watch(httpx.Client(), harmless=lambda request: request.method == "GET")

with operation.attempt(manual, watcher) as attempt:
    assert_type(attempt, Attempt)
    assert_type(attempt.begin_effect(), Mark)
assert_type(journal.retry_if((OSError, KeyError))(OSError()), bool)
assert_type(operation.resolve(attempt=1, committed=True, note="seen"), OperationState)
assert_type(process.run(["true"], timeout=1).outcome, Outcome)


async def browsers(blocking: sync_api.Browser, awaited: async_api.Browser) -> None:
    async with operation.attempt(playwright.watch(awaited)) as inner:
        assert_type(playwright.watch(blocking).context(inner), sync_api.BrowserContext)
        assert_type(playwright.watch(awaited).context(inner), async_api.BrowserContext)


operation.attempt(httpx.Client())  # type: ignore
operation.resolve(committed=True, note="seen")  # type: ignore
journal.operations("ready")  # type: ignore
process.run(["true"])  # type: ignore
