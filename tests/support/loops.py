"""Each way to retry on a predicate: `LOOPS[name](predicate)(function)`, sync or async."""

import inspect

import backoff
import stamina
import tenacity

TRIES = 4
STAMINA = {"attempts": TRIES, "wait_initial": 0, "wait_max": 0, "wait_jitter": 0}
stamina.instrumentation.set_on_retry_hooks([])


def tenacity_options(predicate):
    retry, stop = tenacity.retry_if_exception(predicate), tenacity.stop_after_attempt(TRIES)
    return {"retry": retry, "stop": stop, "reraise": True}


def with_backoff(predicate):
    options = {"max_tries": TRIES, "interval": 0, "logger": None}
    return backoff.on_exception(
        backoff.constant, Exception, giveup=lambda error: not predicate(error), **options
    )


def as_loop(sync_tries, async_tries):
    def decorate(function):
        def run():
            for attempt in sync_tries():
                with attempt:
                    return function()
            raise AssertionError("the library ended the loop without an error")

        async def run_async():
            async for attempt in async_tries():
                with attempt:
                    return await function()
            raise AssertionError("the library ended the loop without an error")

        return run_async if inspect.iscoroutinefunction(function) else run

    return decorate


def tenacity_loop(predicate):
    options = tenacity_options(predicate)
    return as_loop(lambda: tenacity.Retrying(**options), lambda: tenacity.AsyncRetrying(**options))


def stamina_loop(predicate):
    return as_loop(*[lambda: stamina.retry_context(on=predicate, **STAMINA)] * 2)


def plain_loop(predicate):
    def decorate(function):
        def run():
            for left in reversed(range(TRIES)):
                try:
                    return function()
                except Exception as error:
                    if not (left and predicate(error)):
                        raise

        async def run_async():
            for left in reversed(range(TRIES)):
                try:
                    return await function()
                except Exception as error:
                    if not (left and predicate(error)):
                        raise

        return run_async if inspect.iscoroutinefunction(function) else run

    return decorate


DECORATORS = {
    "tenacity": lambda predicate: tenacity.retry(**tenacity_options(predicate)),
    "stamina": lambda predicate: stamina.retry(on=predicate, **STAMINA),
    "backoff": with_backoff,
}
LOOPS = DECORATORS | {
    "tenacity loop": tenacity_loop,
    "stamina loop": stamina_loop,
    "plain": plain_loop,
}
