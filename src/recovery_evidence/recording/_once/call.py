"""One call of a function under `once`: its gate, and what follows a refusal or a failure."""

from collections.abc import Callable
from contextlib import suppress
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

from ... import Cause
from .._attempt import exceptions
from .._attempt.attempt import Attempt, Watcher, owner_of
from .._attempt.owner import Owner
from .._attempt.plan import Plan, check_identity
from .._core import machine
from .._core.model import OperationState, Receipt, Record
from .._errors import AlreadyCompletedError, JournalError, QuarantinedError
from .._gate import Gate, latest_owner
from .._reconcile import Question, Reconciled, find_result, reconcile
from .._snapshot import Found
from .._storage.recorder import Recorder, Source, logger
from . import shared_names, unfinished
from .converter import Converter
from .misfits import ExplainedMisfitError, is_misfit, unwrapped
from .results import ResultCodec

_HOW_TO_STORE = (
    "Store the result with the command `recovery-evidence receipt`, or with `correct_receipt`: as "
    "JSON, unless the function returns str. Or give `once` a `find` that answers with it"
)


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
    converter: Converter | None

    @property
    def hooks(self) -> dict[str, Callable[..., Any]]:
        given = {"name": self.name, "intent": self.intent, "find": self.find, "void": self.void}
        return {option: hook for option, hook in given.items() if callable(hook)}


class Prepared(NamedTuple):
    """A decorated function, with hooks that can take the arguments of the call in hand."""

    function: Callable[..., Any]
    identity: shared_names.Decorated
    codec: ResultCodec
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
        plan = Plan(
            name=self._name,
            intent=intent,
            scope=None,
            lease_seconds=options.lease_seconds,
            watchers=options.watchers,
            amendable=options.amendable,
        )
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
        if unfinished.is_unfinished(result, blocking=owner.blocking):
            if unfinished.is_unstarted_call_of(self._prepared.function, result):
                owner.refute_entry_mark()
            unfinished.refuse(result)
        receipt, failure = self._dump(result)
        if receipt is None and not owner.has_standing_mark and unfinished.may_be_unfinished(result):
            owner.note_unmarked_effect()  # it could also be the answer to a request that nobody saw
            unfinished.refuse(result)
        self._log_if_lost(failure)
        owner.note_return(receipt)
        return self._first_result(result)

    def finish(self) -> None:
        """Raise what interrupted the conversion of the result, which is stored by now."""
        if self._interruption is not None:
            raise self._interruption

    async def handle(self, error: Exception, blocking: bool) -> bool:
        """Deal with a refusal or a failure. If this gives False, the wrapper raises the error.

        If it gives True, `answer` is the result, or is None and the gate is to be entered again.
        """
        owner = latest_owner(self.gate)
        if owner is not None and owner.was_claimed:
            if not exceptions.asks_to_stop(error):
                await self._after_own_failure(owner, error, blocking)
        elif isinstance(error, AlreadyCompletedError):
            receipt = None if error.receipt is None else Receipt(error.receipt, error._receipt_form)
            await self._replay(receipt, error, blocking)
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
        elif not owner.was_overruled:  # the attempt ended as it stood, and no `void` came between
            return
        if record.state is OperationState.READY:
            exceptions.note_freed(error)
        elif record.state is OperationState.COMPLETED and self._is_mine(record) and not self.answer:
            await self._replay(record.receipt, error, blocking)

    async def _replay(self, receipt: Receipt | None, error: Exception, blocking: bool) -> None:
        """Answer with the stored result. If that is of no use, the outside system may have it."""
        shared_names.check_replay(self._recorder.location, self._name, self._prepared.identity)
        try:
            self.answer = Found(self._prepared.codec.load(receipt))
            return
        except Exception as failure:
            if not is_misfit(failure):
                raise unwrapped(failure) from None
        try:
            self.answer = await find_result(self._recorder, self._question(), blocking)
        except Exception as failure:
            self._note_failure(error, failure)
        if self.answer is None:
            stored = "No result is stored"
            if receipt is not None:
                expected = self._prepared.codec.type
                stored = f"What is stored does not fit the function's return type, {expected!r}"
            exceptions.add_note(error, f"{stored}. {_HOW_TO_STORE}")

    async def _reconcile(self, blocking: bool) -> Reconciled:
        result = await reconcile(self._recorder, self._question(), blocking)
        # A void fails an expired owner's request, so that owner may end while the hooks run. It
        # ends only once, so one more try is enough.
        if result.was_overtaken and result.stored.record.state is OperationState.QUARANTINED:
            result = await reconcile(self._recorder, self._question(), blocking)
        if result.found is None:
            return result
        return result._replace(found=Found(self._first_result(result.found.value)))

    def _first_result(self, result: Any) -> Any:
        """Under `-> None` nothing is stored, so the first caller gets what each later one will."""
        shared_names.note_completion(self._recorder.location, self._name, self._prepared.identity)
        return None if self._prepared.codec.type is NoneType else result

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
        if exceptions.asks_to_stop(failure):
            raise failure
        problem = self._in_words(failure)
        logger.error("operation %r could not be reconciled: %s", self._name, problem)
        exceptions.add_note(error, f"Reconciling failed too: {problem}")

    def _as_receipt(self, found: Any) -> Receipt | None:
        receipt, failure = self._dump(found)
        self._log_if_lost(failure)
        return receipt

    def _dump(self, result: Any) -> tuple[Receipt | None, BaseException | None]:
        """The receipt, or why there is none. It never raises: the work has to count as done."""
        try:
            return self._prepared.codec.dump(result), None
        except BaseException as error:
            if not is_misfit(error):
                # A time limit or Ctrl-C is kept for `finish`, and the conversion is done over.
                self._interruption = unwrapped(error)
                with suppress(BaseException):
                    return self._prepared.codec.dump(result), None
            return None, unwrapped(error)

    def _log_if_lost(self, failure: BaseException | None) -> None:
        if failure is not None:
            problem = self._in_words(failure)
            logger.error("operation %r completes without its result: %s", self._name, problem)

    def _in_words(self, failure: BaseException) -> str:
        if isinstance(failure, ExplainedMisfitError):
            return str(failure)
        cause = Cause.from_exception(failure, describe=self._recorder.describe)
        message = "" if cause.message is None else f" {cause.message!r}"
        return f"{cause.name}{message} at {cause.stack[-1]}"
