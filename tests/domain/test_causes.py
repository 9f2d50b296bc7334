import pytest

from recovery_evidence import Cause
from recovery_evidence._capture import callers_frame


def raised(source, filename="job.py"):
    try:
        exec(compile(source, filename, "exec"), {})
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def test_a_cause_keeps_the_name_and_locations_but_no_message():
    cause = Cause.from_exception(raised("def pay():\n raise OSError('token=s3cret')\npay()"))
    assert (cause.name, cause.message) == ("OSError", None)
    assert cause.stack[1:] == ("job.py:3 in <module>", "job.py:2 in pay")
    assert "s3cret" not in repr(cause)


def test_a_message_is_kept_only_through_describe():
    assert Cause.from_exception(OSError("no"), describe=str) == Cause(name="OSError", message="no")
    assert Cause.from_exception(OSError("no"), describe=lambda _: None).message is None


def test_from_exception_cuts_to_the_bounds_and_keeps_the_innermost_frames():
    source = """
def dive(n):
    if n: dive(n - 1)
    raise type('E' * 300, (Exception,), {})('m' * 2000)
dive(50)"""
    cause = Cause.from_exception(raised(source, "d" * 300), describe=str)
    assert (cause.name, cause.message, len(cause.stack)) == ("E" * 256, "m" * 1024, 32)
    assert cause.stack[-1] == "d" * 246 + ":4 in dive"


def test_from_exception_survives_an_exception_whose_attributes_raise():
    def explode(*_):
        raise SystemExit

    class Meta(type):
        __name__ = property(explode)

    hostile = Meta("", (Exception,), {"__str__": explode, "__traceback__": property(explode)})
    assert Cause.from_exception(hostile(), describe=str) == Cause(name="<unnamed>")
    assert Cause.from_exception(OSError(), describe=lambda _: 5).message is None
    assert Cause.from_exception(OSError("\udc80"), describe=str).message == "\\udc80"


def test_ctrl_c_inside_describe_reaches_the_caller():
    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cause.from_exception(OSError(), describe=interrupted)


def test_from_exception_refuses_what_is_not_an_exception():
    with pytest.raises(TypeError, match="^error: expected an exception, got type$"):
        Cause.from_exception(OSError)


def test_a_deep_sdk_does_not_push_the_callers_frame_out():
    sdk = {}
    source = "def send(n):\n    return send(n - 1) if n else 1 / 0"
    exec(compile(source, "/venv/site-packages/sdk.py", "exec"), sdk)
    try:
        exec(compile("send(50)", "/app/shop.py", "exec"), sdk)
    except ZeroDivisionError as error:
        stack = Cause.from_exception(error).stack
    assert stack == ("/app/shop.py:1 in <module>", *["/venv/site-packages/sdk.py:2 in send"] * 31)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            ["/app/main.py", "/app/views.py", "/app/shop.py", "/site-packages/sdk.py"],
            "/app/shop.py",
        ),
        (["/site-packages/shop.py", "/site-packages/sdk.py"], "/site-packages/shop.py"),
        ([], None),
    ],
)
def test_the_callers_frame_is_the_innermost_of_its_own_or_else_the_outermost(files, expected):
    frames = [f"{each}:1 in work" for each in files]
    assert callers_frame(frames) == (expected and f"{expected}:1 in work")
