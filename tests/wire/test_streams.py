import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recovery_evidence import testing, wire
from tests.support import make_evidence

RECORD = wire.dumps(make_evidence())
MIB = 1024 * 1024


class Trickle:
    """Gives a few bytes at a time, as a pipe may."""

    def __init__(self, data, step):
        self.file, self.step = io.BytesIO(data), step

    def read(self, size):
        return self.file.read(min(size, self.step))


def read(data):
    return list(wire.read(io.BytesIO(data.encode() if isinstance(data, str) else data)))


@given(
    values=st.lists(testing.evidence(), max_size=3),
    array=st.booleans(),
    style=st.fixed_dictionaries(
        {"indent": st.sampled_from([None, 2, "\t"]), "ensure_ascii": st.booleans()}
    ),
    newline=st.sampled_from(["\n", "\r\n", "\n \n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    step=st.integers(1, 9),
)
def test_layout_encoding_and_chunking_never_change_what_is_read(
    values, array, style, newline, bom, encoding, step
):
    records = [wire.to_dict(value) for value in values]
    text = "\n".join(json.dumps(item, **style) for item in ([records] if array else records))
    data = (bom + text.replace("\n", newline)).encode(encoding)
    assert list(wire.read(Trickle(data, step + len(data) // 200))) == values


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("data", "good", "message"),
    [
        (f"{RECORD}\n\n{{}}\n", 1, "line 3: version: expected this key"),
        (f"{RECORD}\n{RECORD[:-1]}", 1, "line 2: expected JSON"),
        (f"{RECORD}\n{RECORD[:15]}\n{RECORD}\n", 1, "line 2: expected JSON"),
        (f"{RECORD},\n{RECORD}", 1, "line 1: expected LF or CRLF after a record"),
        (f"[\n{RECORD},\n3]", 1, "[1]: expected an object, got int"),
        (f"[{RECORD},{{}}]", 1, "[1].version: expected this key"),
        (f"[{RECORD}\n", 0, "line 2: expected JSON (Expecting ','"),
        (f"[{RECORD},]", 0, "line 1: expected JSON"),
        (f"[{RECORD}]\n[]", 1, "line 2: expected nothing after the array"),
        ("[", 0, "line 1: expected JSON"),
        (b'{\n"version": 1,\n\n"\xff', 0, "line 4: expected UTF-8"),
        (f"{RECORD}\n".encode() + b"\xc3", 1, "line 2: expected UTF-8"),
        ("9" * 5000, 0, "line 1: expected "),
    ],
    ids=range(13),
)
def test_read_yields_the_good_records_and_then_raises_with_the_faulty_line(
    data, good, message, step
):
    seen = []
    with pytest.raises(wire.WireError) as caught:
        seen.extend(wire.read(Trickle(data.encode() if isinstance(data, str) else data, step)))
    assert str(caught.value).startswith(message)
    assert len(seen) == good


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_read_names_the_line_of_a_bad_byte_in_every_encoding(encoding, bom, step):
    data = f"{bom}{RECORD}\n\n\udc00\n".encode(encoding, "surrogatepass")
    with pytest.raises(wire.WireError, match="^line 3: expected UTF-8 or UTF-16"):
        list(wire.read(Trickle(data, step)))
    with pytest.raises(wire.WireError, match="^line 3: expected UTF-8 or UTF-16"):
        wire.loads(data)


def test_read_leaves_the_file_open():
    file = io.BytesIO(RECORD.encode())
    assert list(wire.read(file)) == [make_evidence()]
    assert not file.closed


def test_files_joined_with_their_byte_order_marks_are_read():
    assert len(read(f"\ufeff{RECORD}\n" * 2)) == 2


def test_a_streamed_record_may_have_4_mib_and_no_more():
    at = "{" + RECORD[1:].rjust(4 * MIB - 1)
    assert len(read(f"{at}\n{at}")) == 2
    for past in ("{ " + at[1:], '{"kind":"' + "x" * (5 * MIB)):
        with pytest.raises(wire.WireError, match="line 1: expected a record of at most 4194304"):
            read(past)


@pytest.mark.parametrize(
    ("filler", "most_mib"), [(b"x", 65), (b" " * 999 + b"\n", 10)], ids=["one line", "many lines"]
)
def test_a_record_that_never_ends_is_refused_after_a_bounded_read(filler, most_mib):
    file = io.BytesIO(b'{"kind":' + filler * ((most_mib + 1) * MIB // len(filler)))
    with pytest.raises(wire.WireError, match="line 1: expected a record of at most 4194304"):
        list(wire.read(file))
    assert file.tell() < most_mib * MIB


@pytest.mark.large
def test_an_array_may_have_64_mib_and_json_lines_more():
    at = "[" + f"{RECORD}]".rjust(64 * MIB - 1)
    assert len(read(at)) == 1
    with pytest.raises(wire.WireError, match="array of at most 67108864 bytes"):
        read("[ " + at[1:])
    assert len(read(f"{RECORD}\n".ljust(MIB) * 65)) == 65


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (2, "utf-16")])
def test_the_memory_of_read_does_not_grow_with_the_number_of_records(indent, encoding):
    def peak(count):
        record = json.dumps(json.loads(RECORD), indent=indent)
        file = io.BytesIO((f"{record}\n" * count).encode(encoding))
        tracemalloc.start()
        try:
            assert sum(1 for _ in wire.read(file)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 1.2 * peak(400)


def test_read_refuses_a_file_opened_in_text_mode():
    with pytest.raises(TypeError, match="binary mode"):
        list(wire.read(io.StringIO(RECORD)))
