"""Wrong programs and right ones. Each check rejects what it claims to catch, and no more."""

import asyncio
import functools
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import attrs
import pytest
import trio

from recovery_evidence import AttemptId, InterruptionKind, decide, wire
from recovery_evidence.recording import (
    Found,
    MemoryJournal,
    SqliteJournal,
    manual,
    require_attempt,
)
from recovery_evidence.testing import (
    Interrupted,
    check_at_most_once,
    check_decision,
    check_retry_loop,
)
from tests.support import BEFORE, CLEAN, QUARANTINE, SAFE
from tests.support.journals import READY, RUNNING, events
from tests.support.loops import LOOPS, plain_loop


def each(*programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.__name__)


def replay(caught, **names):
    return eval(str(caught.value).partition("Replay: ")[2], globals() | names)


# Policies, for check_decision.


def safe_after(name):
    def policy(evidence):
        return SAFE if evidence.causes and evidence.causes[0].name == name else decide(evidence)

    policy.__name__ = f"safe_after_{name}"
    return policy


def safe_after_a_first_refusal_of_kind_error(evidence):
    first = evidence.attempt and evidence.attempt.number == 1
    refused = any(cause.name == "ConnectionRefusedError" for cause in evidence.causes)
    is_error = evidence.kind is InterruptionKind.ERROR
    return SAFE if first and refused and is_error else decide(evidence)


def safe_by_a_message(evidence):
    refused = any("refused" in (cause.message or "") for cause in evidence.causes)
    return SAFE if refused else decide(evidence)


def safe_with_an_intent(evidence):
    return SAFE if evidence.attempt and evidence.attempt.intent else decide(evidence)


def ignores_cleanup(evidence):
    return SAFE if evidence.effect is BEFORE else QUARANTINE


def drops_expected(evidence, *, expected=None):
    return decide(evidence)


def drops_its_options(evidence, **options):
    return decide(evidence)


def drops_a_required_expected(evidence, expected):
    return decide(evidence)


def ignores_expected(field):
    def policy(evidence, expected=None):
        if expected and evidence.attempt:
            expected = attrs.evolve(expected, **{field: getattr(evidence.attempt, field)})
        return decide(evidence, expected=expected)

    policy.__name__ = f"ignores_the_expected_{field}"
    return policy


def trusts_evidence_of_no_attempt(evidence, expected=None):
    return decide(evidence, expected=evidence.attempt and expected)


@pytest.mark.parametrize("allow_stricter", [False, True])
@each(
    *map(safe_after, ["ConnectError", "ConnectionRefusedError", "ConnectTimeout", "gaierror"]),
    safe_after_a_first_refusal_of_kind_error,
    safe_by_a_message,
    safe_with_an_intent,
    ignores_cleanup,
    drops_expected,
    drops_its_options,
    drops_a_required_expected,
    *map(ignores_expected, attrs.fields_dict(AttemptId)),
    trusts_evidence_of_no_attempt,
)
def test_a_policy_with_a_wrong_safe_is_rejected(program, allow_stricter):
    with pytest.raises(AssertionError, match="^expected RetryDisposition.QUARANTINE") as caught:
        check_decision(program, allow_stricter=allow_stricter)
    assert replay(caught, function=program) is SAFE
    assert replay(caught, function=decide) is QUARANTINE


def through_the_wire(evidence):
    return decide(wire.loads(wire.dumps(evidence)))


def requires_expected(evidence, expected):
    assert isinstance(expected, AttemptId)
    return decide(evidence, expected=expected)


def passes_its_options_on(*arguments, **options):
    return decide(*arguments, **options)


def passes_them_to_a_function_without_any(*arguments, **options):
    return through_the_wire(*arguments, **options)


@each(
    decide,
    through_the_wire,
    requires_expected,
    passes_its_options_on,
    passes_them_to_a_function_without_any,
)
def test_check_decision_accepts_any_true_wrapper_of_the_rule(program):
    check_decision(program)


def never_after_a_timeout(evidence):
    return QUARANTINE if evidence.kind is InterruptionKind.TIMEOUT else decide(evidence)


def at_most_three_attempts(evidence, expected=None):
    too_many = evidence.attempt and evidence.attempt.number > 3
    return QUARANTINE if too_many else decide(evidence, expected=expected)


@each(never_after_a_timeout, at_most_three_attempts)
def test_a_stricter_policy_is_accepted_only_if_allowed(program):
    check_decision(program, allow_stricter=True)
    with pytest.raises(AssertionError, match="^expected RetryDisposition.SAFE"):
        check_decision(program)


@pytest.mark.parametrize(
    "function", [lambda e: None if decide(e) is SAFE else QUARANTINE, dir, max]
)
def test_allow_stricter_still_rejects_an_answer_that_is_no_verdict(function):
    with pytest.raises(AssertionError, match="^expected RetryDisposition"):
        check_decision(function, allow_stricter=True)


# Loops, for check_retry_loop. Each style makes a `run` from a policy, which gets `expected` too.


def sync_loop(policy):
    def run(task):
        for left in (2, 1, 0):
            try:
                return task()
            except Interrupted as error:
                if not left or policy(error.evidence, expected=task.attempt) is not SAFE:
                    raise

    return run


def async_loop(policy, sleep):
    async def run(task):
        for left in (2, 1, 0):
            try:
                return await task()
            except Interrupted as error:
                if not left or policy(error.evidence, expected=task.attempt) is not SAFE:
                    raise
            await sleep(0)

    return run


def under_a_trio_deadline(policy):
    async def run(task):
        with trio.fail_after(600):
            return await async_loop(policy, trio.sleep)(task)

    return run


STYLES = {
    "sync": sync_loop,
    "asyncio": lambda policy: async_loop(policy, asyncio.sleep),
    "anyio": lambda policy: async_loop(policy, anyio.sleep),
    "trio deadline": lambda policy: functools.partial(trio.run, under_a_trio_deadline(policy)),
    "trio.run": lambda policy: functools.partial(trio.run, async_loop(policy, trio.sleep)),
    "asyncio.run": lambda policy: lambda task: asyncio.run(async_loop(policy, asyncio.sleep)(task)),
}
in_each_style = pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)


@in_each_style
def test_a_loop_that_passes_expected_is_accepted(style, seed):
    check_retry_loop(style(decide), seed=seed)


@in_each_style
def test_a_stricter_loop_is_accepted_only_if_allowed(style, seed):
    run = style(lambda evidence, expected: never_after_a_timeout(evidence))
    check_retry_loop(run, seed=seed, allow_stricter=True)
    with pytest.raises(AssertionError, match="did not retry a safe first failure"):
        check_retry_loop(run, seed=seed)


@in_each_style
def test_a_laxer_loop_is_rejected_even_if_stricter_ones_are_allowed(style):
    run = style(lambda evidence, expected: ignores_cleanup(evidence))
    with pytest.raises(AssertionError, match="(?s)again after .*allow_stricter=True") as caught:
        check_retry_loop(run, allow_stricter=True)
    with pytest.raises(AssertionError, match=re.escape(str(caught.value))):
        replay(caught, run=run)


class PaymentFailed(Exception):
    """Its argument is the evidence."""


def catching_its_own_error(policy):
    def run(task):
        try:
            return task()
        except PaymentFailed as error:
            if policy(error.args[0]) is not SAFE:
                raise
        return task()

    return run


def test_a_loop_that_catches_its_own_error_is_judged_with_that_error_or_not_at_all():
    blind = catching_its_own_error(lambda evidence: SAFE)
    with pytest.raises(AssertionError, match="no case was retried.*pass error="):
        check_retry_loop(blind, allow_stricter=True)
    with pytest.raises(AssertionError, match="called the task again") as caught:
        check_retry_loop(blind, error=PaymentFailed, allow_stricter=True)
    with pytest.raises(AssertionError, match=re.escape(str(caught.value))):
        replay(caught, run=blind, error=PaymentFailed)
    check_retry_loop(catching_its_own_error(decide), error=PaymentFailed)


@pytest.mark.parametrize("error", [None, repr, KeyboardInterrupt])
def test_error_must_be_a_function_that_makes_an_exception(error):
    with pytest.raises(TypeError, match="^error('s answer)?: expected"):
        check_retry_loop(sync_loop(decide), error=error)


def test_a_trio_loop_that_swallows_its_cancellation_is_rejected():
    async def run(task):
        with suppress(trio.Cancelled):
            return await under_a_trio_deadline(decide)(task)

    with pytest.raises(AssertionError, match="did not let the cancellation through"):
        check_retry_loop(functools.partial(trio.run, run))


def test_a_check_can_be_called_from_a_trio_test():
    async def main():
        check_retry_loop(STYLES["asyncio"](decide), cases=5)

    trio.run(main)


def test_check_retry_loop_gives_each_call_of_the_task_a_new_attempt():
    numbers = []

    def policy(evidence, expected):
        assert evidence.attempt == expected
        numbers.append(expected.number)
        return decide(evidence)

    check_retry_loop(sync_loop(policy))
    assert set(numbers) == {1, 2}


# Whole programs, for check_at_most_once. Each makes a `run` from a journal.


def retried(function):
    """Blindly, so that all safety has to come from the gate."""
    return lambda service: plain_loop(lambda _: True)(functools.partial(function, service))()


def pay(service, attempt):
    service.connect()
    attempt.begin_effect()
    service.commit()


def gated(journal, body=pay, name=lambda service: service.name, **options):
    @retried
    def run(service):
        with journal.operation(name(service)).attempt(manual, **options) as attempt:
            body(service, attempt)

    return run


def leased(journal):
    return gated(journal, lease=600)


def once(journal, body=pay, **options):
    @retried
    @journal.once(lambda service: service.name, manual, lease=600, **options)
    def run(service) -> None:
        body(service, require_attempt())

    return run


def once_whose_lookup_finds_nothing(journal):
    return once(journal, find=lambda held, service: None)


def once_that_takes_every_doubt_for_done(journal):
    return once(journal, find=lambda held, service: Found(None))


def in_a_plain_thread(run, pool=ThreadPoolExecutor(1)):  # noqa: B008
    return lambda service: pool.submit(run, service).result()


def threaded(journal):
    return in_a_plain_thread(gated(journal))


def awaiting(journal, sleep, *, marks_late=False):
    @journal.once(lambda service: service.name, manual)
    async def charge(service) -> None:
        await service.connect()
        if not marks_late:
            await require_attempt().abegin_effect()
        try:
            await service.commit()
        finally:
            await require_attempt().abegin_effect()

    async def run(service):
        for _ in range(3):
            with suppress(ConnectionError):
                return await charge(service)
            await sleep(0)

    return run


def once_under_asyncio(journal, **options):
    return awaiting(journal, asyncio.sleep, **options)


def once_under_trio(journal, **options):
    return functools.partial(trio.run, awaiting(journal, trio.sleep, **options))


def recovers_by_itself(journal):
    def run(service):
        operation = journal.operation(service.name)
        if operation.state is RUNNING:
            number, kind = operation.snapshot().attempt.number, InterruptionKind.PROCESS_EXIT
            operation.recover(attempt=number, kind=kind, cleanup=CLEAN, note="the only worker")
        gated(journal)(service)

    return run


@each(
    gated,
    leased,
    once,
    once_whose_lookup_finds_nothing,
    once_that_takes_every_doubt_for_done,
    threaded,
    once_under_asyncio,
    once_under_trio,
    recovers_by_itself,
)
def test_check_at_most_once_accepts_a_right_program(program, seed, caplog):
    check_at_most_once(program(MemoryJournal()), seed=seed, cases=40)
    check_at_most_once(program(MemoryJournal()), seed=seed, cases=60, crashes=True)
    assert caplog.records == []


@each(once, once_under_asyncio, once_under_trio)
def test_check_at_most_once_accepts_a_right_program_on_a_durable_journal(program, durable, seed):
    check_at_most_once(program(durable), seed=seed, cases=12, crashes=True)
    assert durable.counts()[RUNNING] == 0


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_no_retry_library_reaches_the_journal_after_a_staged_death(loop, seed):
    journal = MemoryJournal()

    def charge(service):
        with journal.operation(service.name).attempt(manual) as attempt:
            pay(service, attempt)

    def run(service):
        loop(journal.retry_if())(lambda: charge(service))()

    check_at_most_once(run, seed=seed, cases=20, crashes=True)


def test_check_at_most_once_accepts_a_program_that_opens_its_journal_for_each_call(path):
    def run(service):
        with SqliteJournal(path) as journal:
            gated(journal)(service)

    check_at_most_once(run, cases=10, crashes=True)


def mark_in_finally(service, attempt):
    service.connect()
    try:
        service.commit()
    finally:
        attempt.begin_effect()


def marks_in_finally(journal):
    return gated(journal, mark_in_finally)


def marks_in_finally_under_once(journal):
    return once(journal, mark_in_finally)


def marks_in_finally_in_a_plain_thread(journal):
    return in_a_plain_thread(marks_in_finally(journal))


def marks_in_finally_under_asyncio(journal):
    return once_under_asyncio(journal, marks_late=True)


def marks_in_finally_under_trio(journal):
    return once_under_trio(journal, marks_late=True)


def stores_a_receipt_whatever_is_raised(journal):
    def body(service, attempt):
        service.connect()
        try:
            service.commit()
        except BaseException:
            attempt.set_receipt("perhaps")
            raise
        attempt.set_receipt("paid")

    return gated(journal, body)


def has_no_journal(journal):
    return lambda service: (retried(lambda _: service.connect())(service), service.commit())


def has_a_new_journal_for_each_call(journal):
    return lambda service: gated(MemoryJournal())(service)


def has_a_random_name(journal):
    def run(service):
        name = uuid.uuid4().hex
        gated(journal, name=lambda _: name)(service)

    return run


LATE_MARKS = (
    marks_in_finally,
    marks_in_finally_under_once,
    marks_in_finally_in_a_plain_thread,
    marks_in_finally_under_asyncio,
    marks_in_finally_under_trio,
    stores_a_receipt_whatever_is_raised,
)


def never_marks(journal):
    """Only its connect is retried, so the missing mark shows in no single call."""

    @journal.once(lambda service: service.name, manual)
    def run(service) -> None:
        retried(lambda _: service.connect())(service)
        service.commit()

    return run


@each(never_marks, has_a_new_journal_for_each_call, has_a_random_name)
def test_a_program_that_used_a_journal_is_called_again_after_it_raised(program):
    with pytest.raises(AssertionError, match="(?s)committed 2 times.*run was called again"):
        check_at_most_once(program(MemoryJournal()))


@each(*LATE_MARKS, has_no_journal)
def test_check_at_most_once_needs_crashes_to_reject_a_late_mark_or_a_forgetful_program(program):
    run = program(MemoryJournal())
    check_at_most_once(run, cases=20)
    with pytest.raises(AssertionError, match="^the service committed 2 times") as caught:
        check_at_most_once(run, crashes=True)
    assert ("took effect, then the worker died" in str(caught.value)) is (program in LATE_MARKS)
    with pytest.raises(AssertionError, match=re.escape(str(caught.value))):
        replay(caught, run=run)


@each(marks_in_finally, marks_in_finally_under_asyncio, marks_in_finally_under_trio)
def test_nothing_of_a_dead_worker_reaches_a_durable_journal(program, durable):
    with pytest.raises(AssertionError, match="took effect, then the worker died"):
        check_at_most_once(program(durable), crashes=True)
    attempts = [notes for operation in durable.operations() for notes in events(operation)]
    assert {tuple(notes) for notes in attempts if "recovered" in notes} == {
        ("started", "recovered")
    }


def test_a_dead_worker_reaches_no_other_journal_and_not_the_service():
    journal, other, dead = MemoryJournal(), MemoryJournal(), set()

    def run(service):
        try:
            gated(journal)(service)
        except Exception:
            raise
        except BaseException:
            dead.add(service.name)
            with suppress(BaseException):
                service.commit()
            other.operation(service.name).withdraw()

    check_at_most_once(run, cases=20, crashes=True)
    assert dead
    assert {other.operation(name).state for name in dead} == {READY}


def test_an_attempt_around_the_check_is_not_taken_for_the_dead_workers():
    around = MemoryJournal().operation("around")
    with around.attempt(manual):
        check_at_most_once(gated(MemoryJournal()), cases=7, crashes=True)
        assert around.state is RUNNING


def voids_nothing(journal):
    def body(service, attempt):
        assert attempt.reference
        pay(service, attempt)

    return once(journal, body, find=lambda held, service: None, void=lambda held, service: True)


def never_retries(journal):
    return journal.once(lambda service: service.name, manual)(pay_once)


def pay_once(service) -> None:
    pay(service, require_attempt())


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("program", "law"), [(voids_nothing, "committed 2 times"), (never_retries, "was not retried")]
)
def test_check_at_most_once_rejects_a_false_void_or_no_retry_with_or_without_crashes(
    program, law, crashes
):
    with pytest.raises(AssertionError, match=law):
        check_at_most_once(program(MemoryJournal()), crashes=crashes)


@pytest.mark.parametrize(
    ("check", "flag"),
    [
        (check_decision, "allow_stricter"),
        (check_retry_loop, "allow_stricter"),
        (check_at_most_once, "crashes"),
    ],
)
def test_a_checks_flag_must_be_a_bool(check, flag):
    with pytest.raises(TypeError, match=f"^{flag}: expected bool"):
        check(print, **{flag: "no"})
