"""One call of a function under `once`: its gate, and what follows a refusal or a failure."""

from collections.abc import Callable, Coroutine
from traceback import walk_tb
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, TypeVar

from ... import Cause
from .._core import machine
from .._core.model import OperationState, Receipt, Record
from .._errors import AlreadyCompletedError, JournalError, QuarantinedError
from .._live import raised
from .._live.attempt import Attempt, Watcher, owner_of
from .._live.gate import Gate, latest_owner
from .._live.owner import Owner
from .._live.plan import Plan, check_identity
from .._reconcile import Question, Reconciled, find_result, reconcile
from .._recorder import Recorder, Source, logger
from .._snapshot import Found
from . import unfinished, users
from .results import Form
from .time_limits import try_again

_T = TypeVar("_T")


class Options(NamedTuple):
    """What the decorator was given."""

    source: Source
    name: str | Callable[..., str]
    intent: str | Callable[..., str | None] | EllipsisType | None
    amendable: bool
    watchers: tuple[Watcher, ...]
    lease_seconds: float | None
    find: Callable[..., Any] | None
    void: Callable[..., Any] | None


class Prepared(NamedTuple):
    """A decorated function, with hooks that can take the arguments of the call in hand."""

    function: Callable[..., Any]
    label: str
    form: Form
    options: Options
    name: Callable[..., str]
    intent: Callable[..., str | None] | None = None
    find: Callable[..., Any] | None = None
    void: Callable[..., Any] | None = None


class OnceCall:
    """A wrapper enters `gate`, and gives `keep` the function's result or `handle` its error.

    However the call ends, the wrapper then calls `finish`.
    """

    def __init__(
        self,
        recorder: Recorder,
        prepared: Prepared,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        options = prepared.options
        self._name = prepared.name(*arguments, **keywords)
        self._intent = intent = prepared.intent(*arguments, **keywords) if prepared.intent else None
        check_identity(self._name, intent)
        lease, watchers = options.lease_seconds, options.watchers
        plan = Plan(self._name, intent, None, lease, watchers, True, options.amendable)
        self.gate = Gate(recorder, plan)
        self._recorder = recorder
        self.answer: Found[Any] | None = None
        self._prepared = prepared
        self._interruption: BaseException | None = None  # raised while a result was converted
        self._arguments = arguments
        self._keywords = keywords

    def keep(self, attempt: Attempt, result: Any) -> Any:
        """Have the attempt's end complete the operation, and store the result in the same write."""
        owner = owner_of(attempt)
        if unfinished.is_unfinished(result, owner.blocking):
            if unfinished.is_unstarted_call_of(self._prepared.function, result):
                owner.refute_entry_mark()
            _refuse(result)
        receipt, failure = self._convert(self._prepared.form.dump, result)
        if receipt is None and not owner.has_standing_mark and unfinished.may_be_unfinished(result):
            owner.note_unmarked_effect()  # it could also be the answer to a request that nobody saw
            _refuse(result)
        if failure is not None:
            self._log_lost_result(failure)
        owner.note_return(receipt)
        users.note_run(self._recorder.location, self._name, self._prepared.label)
        return result

    def finish(self) -> None:
        """A time limit that came during a conversion has waited for the result to be stored."""
        if self._interruption is not None:
            raise self._interruption

    async def handle(self, error: Exception, blocking: bool) -> bool:
        """False if the error stands. Otherwise return `answer`, or without one, enter again."""
        owner = latest_owner(self.gate)
        if owner is not None and owner.was_claimed:
            if not raised.asks_to_stop(error):
                await self._after_own_failure(owner, error, blocking)
        elif isinstance(error, AlreadyCompletedError):
            await self._replay(error._stored_receipt, error, blocking)
        elif isinstance(error, QuarantinedError):
            return await self._after_refusal(error, blocking) and self._interruption is None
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

    async def _replay(self, receipt: Receipt | None, error: Exception, blocking: bool) -> None:
        """Answer with the stored result. If that is of no use, the outside system may have it."""
        users.note_replay(self._recorder.location, self._name, self._prepared.label)
        result, failure = self._convert(self._prepared.form.load, receipt)
        if failure is None:
            self.answer = Found(result)
        elif self._interruption is None:
            try:
                self.answer = await find_result(self._recorder, self._question(), blocking)
            except Exception as failure:
                self._note_failure(error, failure)
            if self.answer is None:
                raised.add_note(error, _why_no_result(receipt))

    async def _reconcile(self, blocking: bool) -> Reconciled:
        result = await reconcile(self._recorder, self._question(), blocking)
        # A void fails an expired owner's request, so that owner may end while the hooks run. It
        # ends only once, so one more try is enough.
        if result.was_overtaken and result.stored.record.state is OperationState.QUARANTINED:
            result = await reconcile(self._recorder, self._question(), blocking)
        if result.found is not None:
            users.note_run(self._recorder.location, self._name, self._prepared.label)
        return result

    def _question(self) -> Question:
        prepared = self._prepared
        find, void = self._with_arguments(prepared.find), self._with_arguments(prepared.void)
        return Question(self._name, self._intent, find, void, self._as_receipt)

    def _is_mine(self, record: Record) -> bool:
        """An amendable operation may have moved on to other content since this call saw it."""
        return machine.accepts(record, self._intent)

    def _with_arguments(self, hook: Callable[..., Any] | None) -> Callable[[Any], Any] | None:
        if hook is None:
            return None
        return lambda snapshot: hook(snapshot, *self._arguments, **self._keywords)

    def _note_failure(self, error: Exception, failure: Exception) -> None:
        """The caller still gets `error`. Only `describe` may let the failure's text out."""
        if raised.asks_to_stop(failure):
            raise failure
        problem = self._in_words(failure) + _naming_the_hook(failure)
        logger.error("operation %r could not be reconciled: %s", self._name, problem)
        raised.add_note(error, f"Reconciling failed too: {problem}")

    def _as_receipt(self, found: Any) -> Receipt | None:
        receipt, failure = self._convert(self._prepared.form.dump, found)
        if failure is not None:
            self._log_lost_result(failure)
        return receipt

    def _convert(
        self, convert: Callable[[Any], _T], value: Any
    ) -> tuple[_T | None, Exception | None]:
        """The converted value, or None and the reason why this value cannot be converted."""
        try:
            return convert(value), None
        except BaseException as error:
            converted, failure, interruption = try_again(convert, value, error)
        if interruption is not None:
            self._interruption = interruption
        return converted, failure

    def _log_lost_result(self, failure: Exception) -> None:
        """The work is done, and has to count as done even so."""
        problem = self._in_words(failure)
        logger.error("operation %r completes without its result: %s", self._name, problem)

    def _in_words(self, failure: Exception) -> str:
        cause = Cause.from_exception(failure, describe=self._recorder.describe)
        message = "" if cause.message is None else f" {cause.message!r}"
        return f"{cause.name}{message} at {cause.stack[-1]}"


def _why_no_result(receipt: Receipt | None) -> str:
    problem = "has no receipt"
    if receipt is not None:
        problem = "has a receipt that does not fit the function's return type"
    return (
        f"The completed operation {problem}. Give `once` a `find` that answers with the result, "
        "or store it with the command `receipt`: as JSON, unless the function returns str"
    )


def _naming_the_hook(failure: Exception) -> str:
    """A hook's error is usually raised deep in a client. The hook is the first frame not ours."""
    for frame, line in walk_tb(failure.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("recovery_evidence."):
            return f", under line {line} of {frame.f_code.co_name}"
    return ""


def _refuse(result: object) -> NoReturn:
    if isinstance(result, Coroutine):
        result.close()  # nobody will await it now
    raise TypeError(
        f"once: the function returned a {type(result).__name__}, whose work could run outside the "
        "attempt; await it or use it up inside the function, or put `once` on the function that "
        "does the work"
    )
