import io
import json
import os
import pickle
import re
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from stepmeter.tensorlog import DamagedLogError, Spec, TruncatedLogWarning, Writer, read

SPECS = {
    "features": [Spec("loss", "float", (1,)), Spec("ids", "int16_t", (2, 2), port=1)],
    "score": Spec("reward", "double", (1,)),
    "advice": Spec("action", "int64_t"),
}
HEADER = (
    b'{"features":[{"name":"loss","type":"float","port":0,"shape":[1]},'
    b'{"name":"ids","type":"int16_t","port":1,"shape":[2,2]}],'
    b'"score":{"name":"reward","type":"double","port":0,"shape":[1]},'
    b'"advice":{"name":"action","type":"int64_t","port":0,"shape":[]}}\n'
)
# Context, whether it is a switch, index, and the number that the tensors are made from.
ROWS = [("train", True, 0, 1), ("train", False, 1, 2), ("val", True, 0, 3), ("train", True, 2, 4)]


def features_of(number):
    return {"loss": np.float32([number / 2]), "ids": np.int16([[10, number], [-1, 0x0A0A]])}


def record(context, switch, index, number, score=None):
    return b"".join(
        [
            b'{"context":"%s"}\n' % context.encode() if switch else b"",
            b'{"observation":%d}\n' % index,
            struct.pack("<f4h", number / 2, 10, number, -1, 0x0A0A),
            b'\n{"outcome":%d}\n' % index,
            struct.pack("<d", -number if score is None else score),
            b"\n",
        ]
    )


RECORDS = [record(*row) for row in ROWS]
LOG = HEADER + b"".join(RECORDS)


def write_rows(writer, rows):
    for context, _, _, number in rows:
        writer.write(features_of(number), -number, context=context)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.log"


def read_bytes(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return read(path)


def round_trip(path, value, spec=None):
    with Writer(path, spec and [spec]) as writer:
        writer.write({"x": value})
    (observation,) = read(path)
    return observation.features["x"]


def test_the_writer_follows_the_format_byte_for_byte(path):
    with Writer(path, **SPECS) as writer:
        write_rows(writer, ROWS)
    assert path.read_bytes() == LOG


def test_the_reader_gives_specs_and_values(path):
    log = read_bytes(path, LOG)
    assert {"features": list(log.features), "score": log.score, "advice": log.advice} == SPECS
    for observation, (context, _, index, number) in zip(log, ROWS, strict=True):
        assert (observation.context, observation.index) == (context, index)
        np.testing.assert_equal(observation.features, features_of(number))
        assert observation.score.tolist() == [-number]


def test_text_is_escaped_as_llvm_does_it():
    output = io.BytesIO()
    Writer(output).write({}, context='é"\\b\b\f\n\x1f/')
    assert output.getvalue().split(b"\n")[1].decode() == (
        r'{"context":"é\"\\b\u0008\u000c\n\u001f/"}'
    )


def test_an_end_only_reward_leaves_zero_in_the_earlier_scores(path):
    with Writer(path, **SPECS) as writer:
        for context, _, _, number in ROWS:
            writer.write(features_of(number), context=context)
            if context == "val":
                writer.reward(7.5)
                with pytest.raises(ValueError, match="No observation is waiting"):
                    writer.reward(1)
    scores = [0, 0, 7.5, 0]
    assert path.read_bytes() == HEADER + b"".join(map(record, *zip(*ROWS, strict=True), scores))


def test_specs_are_inferred_from_the_first_observation(path):
    with Writer(path) as writer:
        writer.write({"step": 1, "x": torch.zeros(2, 3)}, score=0)
        writer.write({"x": torch.ones(2, 3), "step": 2}, score=0.5)
    log = read(path)
    assert log.features == (Spec("step", "int64_t"), Spec("x", "float", (2, 3)))
    assert [(int(o.features["step"]), float(o.score)) for o in log] == [(1, 0), (2, 0.5)]


def test_a_log_without_observations_keeps_its_specs(path):
    specs = (Spec("x", torch.float32, (1000,)),)
    Writer(path, specs).close()
    log = read(path)
    assert (log.features, list(log)) == (specs, [])


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (torch.tensor([1.5, -(2.0**100)], dtype=torch.bfloat16, requires_grad=True), np.float32),
        (torch.tensor([0.1, 65504], dtype=torch.float16), np.float32),
        (torch.tensor([True, False]), np.uint8),
        (torch.arange(6).reshape(2, 3).T, np.int64),
        (torch.tensor(2.0, requires_grad=True).expand(2, 2), np.float32),
        (torch.tensor(3, dtype=torch.int8), np.int8),
        (np.arange(40_000.0).reshape(200, 200).T[::-1], np.float64),
        (np.array([1, 256], dtype=">i4"), np.int32),
        (np.array([True, False]), np.uint8),
        (np.float16(0.5), np.float32),
    ],
)
def test_tensors_of_any_layout_keep_their_values(path, value, stored):
    array = round_trip(path, value)
    assert (array.dtype, array.tolist()) == (stored, value.tolist())


@pytest.mark.gpu
def test_device_tensors_keep_their_values(path):
    value = torch.randn(4, 3, device="cuda", dtype=torch.bfloat16, requires_grad=True).T
    assert round_trip(path, value).tolist() == value.tolist()


@pytest.mark.parametrize(
    ("value", "spec"),
    [
        ([0.5], Spec("x", np.float32, (1,))),
        ([[1, 255]], Spec("x", "uint8", (1, 2))),
        ([1, 2**64 - 1], Spec("x", "uint64_t", (2,))),
    ],
)
def test_python_numbers_take_the_specs_type(path, value, spec):
    array = round_trip(path, value, spec)
    assert (array.dtype, array.tolist()) == (spec.dtype, value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.zeros(4, np.int16)}, r"'ids' has shape \(4,\), but .* \(2, 2\)"),
        ({"ids": np.zeros((2, 2), np.int64)}, "'ids' has type int64, but .* int16"),
        ({"ids": [[0, 0], [0, 2**15]]}, "'ids' .* does not fit"),
        ({"ids": [[0, 0], [0, 0.5]]}, "'ids' .* does not fit"),
        ({"ids": [[0, 0], [0]]}, "'ids' must be a dense array"),
        ({"ids": torch.eye(2).to_sparse()}, "'ids' must be a dense array"),
        ({"loss": 1e300}, "'loss' .* does not fit"),
        ({"loss": ["1.5"]}, "'loss' .* does not fit"),
        ({"loss": None}, "'loss' has type object"),
        ({"los": 0.0}, "'los' is not in this log"),
    ],
)
def test_a_bad_feature_is_named_and_leaves_no_trace(path, change, message):
    with Writer(path, **SPECS) as writer:
        for row in ROWS:
            with pytest.raises(ValueError, match=message):
                writer.write(features_of(9) | change, 0, context="other")
            write_rows(writer, [row])
    assert path.read_bytes() == LOG


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {"loss": 1.0}}, "'ids' is missing"),
        ({"features": [1.0]}, "map names to tensors"),
        ({"score": [1, 2]}, "'reward' has shape"),
        ({"context": 3}, "context must be a string"),
    ],
)
def test_a_bad_call_writes_nothing(arguments, message):
    output = io.BytesIO()
    with pytest.raises(ValueError, match=message):
        Writer(output, **SPECS).write(**{"features": features_of(1)} | arguments)
    assert output.getvalue() == b""


def test_a_score_cannot_join_a_log_that_began_without_one():
    writer = Writer(io.BytesIO())
    writer.write({"x": 1})
    with pytest.raises(ValueError, match="has no score"):
        writer.write({"x": 1}, 1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Spec("x", np.complex64), "'x' has type"),
        (lambda: Spec("x", "float", (-1,)), "shape of 'x'"),
        (lambda: Spec("x", "float", 3), "shape of 'x'"),
        (lambda: Spec("x", "float", port=True), "port of 'x'"),
        (lambda: Spec(1, "float"), "name must be a string"),
        (lambda: Writer("a", [Spec("x", "float")] * 2), "2 features are named 'x'"),
        (lambda: Writer("a", ["x"]), "Expected a Spec"),
        (lambda: Writer("a", score=True), "Expected a Spec"),
        (lambda: Writer(io.StringIO()), "'wb'"),
    ],
)
def test_bad_arguments_are_refused_by_the_constructor(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_new_writer_does_no_io_and_pickles(path):
    writer = pickle.loads(pickle.dumps(Writer(path, **SPECS)))
    assert not path.exists()
    writer.close()
    assert path.read_bytes() == HEADER
    with pytest.raises(ValueError, match="is closed"):
        write_rows(writer, ROWS)


def test_an_existing_log_is_replaced_only_on_request_and_its_arrays_stay_valid(path):
    first = next(read_bytes(path, LOG))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Writer(path).write({"x": 1})
    assert path.read_bytes() == LOG
    with Writer(path, overwrite=True) as writer:
        writer.write({"x": 1})
    assert [list(o.features) for o in read(path)] == [["x"]]
    np.testing.assert_equal(first.features, features_of(1))


class WriteOnly:
    def __init__(self, capacity_bytes=2**30):
        self.data = bytearray()
        self.capacity_bytes = capacity_bytes

    def write(self, data):
        if len(self.data) + len(data) > self.capacity_bytes:
            raise OSError("No space left on device")
        self.data += data


@pytest.mark.parametrize("stop", range(len(ROWS)))
def test_a_state_continues_the_log_as_if_unbroken(stop):
    output = WriteOnly()
    writer = Writer(output, **SPECS)
    write_rows(writer, ROWS[:stop])
    state = json.loads(json.dumps(writer.state_dict()))
    with Writer(output, **SPECS, state=state) as resumed:
        write_rows(resumed, ROWS[stop:])
    assert output.data == LOG


def test_a_reward_can_arrive_after_a_resume():
    output = WriteOnly()
    writer = Writer(output, **SPECS)
    writer.write(features_of(1), context="train")
    Writer(output, state=writer.state_dict()).reward(-1)
    assert output.data == HEADER + RECORDS[0]


def test_a_path_is_rewound_to_the_state_only_on_request(path):
    with Writer(path, **SPECS) as writer:
        write_rows(writer, ROWS[:2])
        state = writer.state_dict()
        writer.write(features_of(99), context="lost")
    with pytest.raises(FileExistsError):
        Writer(path, state=state).close()
    with Writer(path, state=state, overwrite=True) as resumed:
        write_rows(resumed, ROWS[2:])
    assert path.read_bytes() == LOG
    with pytest.raises(ValueError, match="holds 0 bytes"):
        Writer(path.with_name("other.log"), state=state).close()
    with pytest.raises(ValueError, match="cannot be continued"):
        Writer(path, [Spec("x", "float")], state=state)


def test_nothing_is_appended_to_half_an_observation(path):
    output = WriteOnly(capacity_bytes=150_000)
    features = {"x": np.ones(100_000, np.uint8)}
    with Writer(output) as writer:
        writer.write(features)
        with pytest.raises(OSError, match="No space"):
            writer.write(features)
        with pytest.raises(ValueError, match="failed part way"):
            writer.write(features)
    with pytest.warns(TruncatedLogWarning):
        assert len(list(read_bytes(path, output.data))) == 1


def test_short_writes_of_an_unbuffered_file_are_completed(path):
    class Trickle(io.FileIO):
        def write(self, data):
            return super().write(data[:7])

    with Trickle(path, "w") as file, Writer(file, **SPECS) as writer:
        write_rows(writer, ROWS)
    assert path.read_bytes() == LOG


@pytest.mark.parametrize("size_bytes", [100, 30_000, 65_536, 200_001])
@pytest.mark.parametrize("short_writes", [False, True])
def test_a_path_gets_every_byte_at_any_tensor_size(path, monkeypatch, size_bytes, short_writes):
    if short_writes:
        monkeypatch.setattr(os, "writev", lambda fd, parts: os.write(fd, b"".join(parts)[:3001]))
    tensors = np.random.default_rng(0).integers(0, 256, (4, size_bytes), np.uint8)
    with Writer(path) as writer:
        for tensor in tensors:
            writer.write({"a": tensor, "b": tensor[::-1]})
        writer.flush()
        assert path.read_bytes().split(b"\n", 1)[1] == b"".join(
            b'{"observation":%d}\n%s%s\n' % (index, tensor.tobytes(), tensor[::-1].tobytes())
            for index, tensor in enumerate(tensors)
        )


def test_a_writer_that_is_never_closed_loses_nothing(path):
    write_rows(Writer(path, **SPECS), ROWS)
    assert path.read_bytes() == LOG


def test_a_log_cut_at_any_byte_gives_its_whole_observations_and_a_warning(path):
    ends = np.cumsum([len(part) for part in (HEADER, *RECORDS)]).tolist()
    for size in range(len(LOG) + 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            count = len(list(read_bytes(path, LOG[:size])))
        assert count == sum(end <= size for end in ends[1:])
        assert [w.category for w in caught] == ([] if size in ends else [TruncatedLogWarning])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'{"features"', b"\x89PNG"),
        (HEADER, HEADER.replace(b"int16_t", b"float16")),
        (HEADER, HEADER.replace(b"[2,2]", b"[-2,2]")),
        (HEADER, HEADER.replace(b"[2,2]", b"[0,%d]" % 10**30)),
        (HEADER, b'{"features":' + b"[" * 100_000 + b"\n"),
        (b'{"observation":1}', b'{"observation":5}'),
        (b'\n{"outcome":1}', b'x\n{"outcome":1}'),
        (b'{"outcome":2}', b'{"outcome":0}'),
        (b'{"context":"val"}', b'{"context":12345}'),
        (b'{"context":"val"}', b'{"context":"\xff"}'),
    ],
    ids=range(10),
)
def test_damage_is_reported_with_its_byte_offset(path, old, new):
    with pytest.raises(DamagedLogError, match=rf"{re.escape(str(path))} .* byte {LOG.index(old)},"):
        list(read_bytes(path, LOG.replace(old, new)))


def test_a_header_that_claims_more_than_the_file_holds_is_refused_at_once(path):
    with pytest.raises(DamagedLogError, match="claims 2000000000000012 bytes"):
        read_bytes(path, LOG.replace(b"[2,2]", b"[1000000000000000]"))


def test_large_tensors_are_not_copied_and_outlive_their_reader(path):
    value = np.arange(2**20)
    tracemalloc.start()
    try:
        with Writer(path) as writer:
            for _ in range(4):
                writer.write({"x": value, "empty": value[:0]})
        arrays = [observation.features["x"] for observation in read(path)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    path.unlink()
    assert peak_bytes < value.nbytes / 10
    assert [np.array_equal(array, value) for array in arrays] == [True] * 4
    assert not arrays[0].flags.writeable


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.data())
def test_whatever_is_written_reads_back_bit_for_bit(tmp_path_factory, data):
    text = st.text(st.sampled_from('ab"\\\b\f\n\0é😀'), max_size=3)
    dtypes = st.sampled_from(["f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
    shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
    tensor_kinds = st.builds(hnp.arrays, dtypes, shapes)
    features = st.fixed_dictionaries(data.draw(st.dictionaries(text, tensor_kinds, max_size=3)))
    score = data.draw(tensor_kinds | st.just(st.none()))
    written = data.draw(st.lists(st.tuples(features, score, text), min_size=1, max_size=5))

    def bits(array):
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    path = tmp_path_factory.getbasetemp() / "property.log"
    with Writer(path, overwrite=True) as writer:
        for values, reward, context in written:
            writer.write(values, reward, context=context)
    seen_contexts = []
    for got, (values, reward, context) in zip(read(path), written, strict=True):
        assert (got.context, got.index) == (context, seen_contexts.count(context))
        assert {n: bits(a) for n, a in got.features.items()} == {
            n: bits(a) for n, a in values.items()
        }
        assert bits(got.score) == bits(reward)
        seen_contexts.append(context)


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("width", [0, 3, 20_000])
def test_rows_are_written_as_they_would_be_one_by_one(rows, width):
    wide = torch.arange(rows * width).view(width, rows).T.bfloat16()
    flags = np.arange(rows) % 2 == 0
    together, singly = io.BytesIO(), io.BytesIO()
    with Writer(together) as first, Writer(singly) as second:
        for context in ("a", "b", "a"):
            first.write_rows({"step": 7, "wide": wide, "flag": flags}, context=context)
            for row in range(rows):
                second.write({"step": 7, "wide": wide[row], "flag": flags[row]}, context=context)
    assert together.getvalue() == singly.getvalue()


def test_a_writer_continues_from_a_place_found_by_reading(tmp_path):
    path = tmp_path / "log"

    def write(numbers, **options):
        with Writer(path, overwrite=True, **options) as writer:
            for number in numbers:
                writer.write({"x": number}, context="ab"[number // 2 % 2])
        return path.read_bytes()

    whole = write(range(6))
    for kept in range(7):
        state = read(path).state_before(lambda o, kept=kept: o.features["x"] >= kept)
        assert write(range(kept, 6), state=state) == whole


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_huge_line_is_refused_with_the_limit(tmp_path, ending):
    with (path := tmp_path / "huge.log").open("wb") as file:
        file.write(b'{"features":')
        file.truncate(file.seek(3 * 10**9))
        file.write(ending)
    with pytest.raises(ValueError, match="16 MB"):
        read(path)
