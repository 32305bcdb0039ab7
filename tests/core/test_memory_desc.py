import numpy as np
import pytest

from pydnn import InvalidArguments, MemoryDesc
from pydnn.core.memory import streaming_zeros


@pytest.mark.parametrize(
    ("dims", "tags", "strides"),
    [
        ((2, 3, 4), (None, "any", "tnc", "abc"), (12, 4, 1)),
        ((2, 3, 4), ("ntc", "bac"), (4, 8, 1)),
        ((1, 2, 3, 4, 5), ("ldigo", "abcde"), (120, 60, 20, 5, 1)),
        ((1, 2, 3, 4, 5), ("ldgoi", "abdec"), (120, 60, 1, 15, 3)),
    ],
)
def test_tags_are_strides(dims, tags, strides):
    assert {MemoryDesc(dims, "f32", tag) for tag in tags} == {MemoryDesc(dims, "f32", strides)}
    assert MemoryDesc(dims, strides=strides).allocate().strides == tuple(4 * s for s in strides)


@pytest.mark.parametrize(
    ("name", "numpy", "size"),
    [("f32", "float32", 4), ("f64", "float64", 8), ("bf16", "bfloat16", 2), ("u8", "uint8", 1)],
)
def test_types_by_either_name(name, numpy, size):
    array = MemoryDesc((2,), name).allocate()
    assert (array.dtype.name, array.itemsize) == (numpy, size)
    assert MemoryDesc((2,), array.dtype) == MemoryDesc((2,), name)


def test_padded_rows():
    md = MemoryDesc((2, 3), strides=(7, 2))
    assert (md.size, md.is_dense, md.allocate().strides) == (6, False, (28, 8))
    assert repr(md) == "MemoryDesc((2, 3), 'f32', strides=(7, 2))"


def test_an_array_gives_its_order_of_axes():
    batch_first = np.zeros((3, 2, 4), np.float32).swapaxes(0, 1)
    assert MemoryDesc.of("x", batch_first) == MemoryDesc((2, 3, 4), "f32", "ntc")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5,), "dims: expected a sequence"),
        (((2, -1),), "dims: .*-1"),
        (((2, 1.5),), "dims: .*1.5"),
        (((2,), "float"), "dtype: expected one of f32"),
        (((2,), np.complex64), "complex64"),
        (((2,), np.dtype(">f4")), "byte order"),
        (((2, 3), "f32", "tnc"), "tag: .*'tnc'"),
        (((2, 3), "f32", "aa"), "tag: .*'aa'"),
        (((2, 3), "f32", (3,)), "strides: expected one for each"),
        (((2, 3), "f32", (2, 1)), "strides: expected a place of its own"),
        (((2, 3), "f32", (-3, 1)), "strides: .*-3"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InvalidArguments, match=message):
        MemoryDesc(*arguments)


def test_large_arrays_begin_on_a_cache_line():
    for dims in ((2049,), (7, 999), (100, 3, 50)):
        array = MemoryDesc(dims).allocate()
        assert (array.shape, array.ctypes.data % 64, array.flags.c_contiguous) == (dims, 0, True)


def test_streaming_memory_is_zero_aligned_and_nobody_elses():
    arrays = [streaming_zeros(size) for size in (0, 5, 100_001, 1 << 20, 999_999, 2 << 20, 100_000)]
    for number, array in enumerate(arrays):
        assert not array.any() and (not array.size or array.ctypes.data % 4096 == 0)
        array[:] = number
    assert all((array == number).all() for number, array in enumerate(arrays))
    with pytest.raises(MemoryError):
        streaming_zeros(1 << 60)
