"""One call of a function under `once`: its gate, and what follows a refusal or a failure."""

import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple, TypeVar

from ... import Cause
from .._core import machine
from .._core.model import OperationState, Record
from .._errors import AlreadyCompletedError, JournalError, QuarantinedError
from .._live import raised
from .._live.attempt import Attempt, Watcher, owner_of
from .._live.gate import Gate, latest_owner
from .._live.owner import Owner
from .._live.plan import Plan, check_identity
from .._reconcile import Question, Reconciled, find_result, reconcile
from .._recorder import Recorder, Source, logger
from .._snapshot import Found
from .results import Form

_T = TypeVar("_T")

_UNFINISHED = (GeneratorType, AsyncGeneratorType, CoroutineType)


class Options(NamedTuple):
    """What the decorator was given."""

    source: Source
    name: Any
    intent: Any
    amendable: bool
    watchers: tuple[Watcher, ...]
    lease_seconds: float | None
    find: Callable[..., Any] | None
    void: Callable[..., Any] | None


class Call:
    """A wrapper enters `gate`, and gives `keep` the function's result or `handle` its error."""

    def __init__(
        self,
        options: Options,
        form: Form,
        recorder: Recorder,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        self._name = options.name(*arguments, **keywords)
        self._intent = intent = options.intent(*arguments, **keywords) if options.intent else None
        check_identity(self._name, intent)
        lease, watchers = options.lease_seconds, options.watchers
        plan = Plan(self._name, intent, None, lease, watchers, True, options.amendable)
        self.gate = Gate(recorder, plan)
        self._recorder = recorder
        self.answer: Found[Any] | None = None
        self._options = options
        self._form = form
        self._arguments = arguments
        self._keywords = keywords

    def keep(self, attempt: Attempt, result: Any) -> Any:
        """Have the attempt's end complete the operation, and store the result in the same write."""
        owner = owner_of(attempt)
        if isinstance(result, _UNFINISHED) or (owner.blocking and inspect.isawaitable(result)):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(
                f"once: the function returned a {type(result).__name__}, whose work would run "
                "outside the attempt; await it, or put `once` on the function that does the work"
            )
        owner.note_return(self._as_receipt(result))
        return result

    async def handle(self, error: Exception, blocking: bool) -> bool:
        """False if the error stands. Otherwise return `answer`, or without one, enter again."""
        owner = latest_owner(self.gate)
        if owner is not None and owner.was_claimed:
            if not raised.asks_to_stop(error):
                await self._after_own_failure(owner, error, blocking)
        elif isinstance(error, AlreadyCompletedError):
            await self._replay(error.receipt, error, blocking)
        elif isinstance(error, QuarantinedError):
            return await self._after_refusal(error, blocking)
        return self.answer is not None

    async def _after_refusal(self, refusal: QuarantinedError, blocking: bool) -> bool:
        try:
            stored, self.answer, _ = await self._reconcile(blocking)
        except JournalError:
            raise
        except Exception as failure:
            self._note_failure(refusal, failure)
            return False
        record = stored.record
        return record.state is not OperationState.QUARANTINED or not self._is_mine(record)

    async def _after_own_failure(self, owner: Owner, error: Exception, blocking: bool) -> None:
        record = owner.last_record
        if record.state is OperationState.QUARANTINED and machine.is_latest(record, owner.claim):
            try:
                stored, self.answer, _ = await self._reconcile(blocking)
            except Exception as failure:
                self._note_failure(error, failure)
                return
            record = stored.record
        elif not owner.was_overruled:  # otherwise, whoever asked `void` has moved the record on
            return
        if record.state is OperationState.READY:
            raised.note_freed(error)
        elif record.state is OperationState.COMPLETED and self._is_mine(record) and not self.answer:
            await self._replay(record.receipt, error, blocking)

    async def _replay(self, receipt: str | None, error: Exception, blocking: bool) -> None:
        """Answer with the stored result. If that is of no use, the outside system may have it."""
        self.answer = self._from_receipt(receipt)
        if self.answer is None:
            try:
                self.answer = await find_result(self._recorder, self._question(), blocking)
            except Exception as failure:
                self._note_failure(error, failure)

    async def _reconcile(self, blocking: bool) -> Reconciled:
        result = await reconcile(self._recorder, self._question(), blocking)
        # A void fails an expired owner's request, so that owner may end while the hooks run. It
        # ends only once, so one more try is enough.
        if result.was_overtaken and result.stored.record.state is OperationState.QUARANTINED:
            return await reconcile(self._recorder, self._question(), blocking)
        return result

    def _question(self) -> Question:
        options = self._options
        find, void = self._with_arguments(options.find), self._with_arguments(options.void)
        return Question(self._name, self._is_mine, find, void, self._as_receipt)

    def _is_mine(self, record: Record) -> bool:
        """An amendable operation may have moved on to other content since this call saw it."""
        return machine.has_intent(record, self._intent)

    def _with_arguments(self, hook: Callable[..., Any] | None) -> Callable[[Any], Any] | None:
        if hook is None:
            return None
        return lambda snapshot: hook(snapshot, *self._arguments, **self._keywords)

    def _note_failure(self, error: Exception, failure: Exception) -> None:
        """The caller still gets `error`. Only `describe` may let the failure's text out."""
        if raised.asks_to_stop(failure):
            raise failure
        problem = self._in_words(failure)
        logger.error("operation %r could not be reconciled: %s", self._name, problem)
        vars(error).setdefault("__notes__", []).append(f"Reconciling failed too: {problem}")

    def _as_receipt(self, result: Any) -> str | None:
        try:
            return _try_twice(self._form.dump, result)
        except Exception as failure:  # the work is done, and must still count as done
            problem = self._in_words(failure)
            logger.error("operation %r completes without its result: %s", self._name, problem)
            return None

    def _from_receipt(self, receipt: str | None) -> Found[Any] | None:
        try:
            return Found(_try_twice(self._form.load, receipt))
        except Exception:
            return None

    def _in_words(self, failure: Exception) -> str:
        cause = Cause.from_exception(failure, describe=self._recorder.describe)
        message = "" if cause.message is None else f" {cause.message!r}"
        return f"{cause.name}{message} at {cause.stack[-1]}"


def _try_twice(convert: Callable[[Any], _T], value: Any) -> _T:
    """A queue's time limit can land on any line, and must not pass for a value's own fault."""
    try:
        return convert(value)
    except Exception:
        return convert(value)
