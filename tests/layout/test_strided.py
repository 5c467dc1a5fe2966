"""Layouts and memory formats against PyTorch's."""

import random

import pytest
import torch

from npusim._layout import (
    MAX_DIMS,
    MemoryFormat,
    contiguous,
    dtypes,
    in_format,
    is_contiguous,
    like,
    strided,
    suggest_memory_format,
)

F32 = dtypes.float32
FORMATS = [(each, getattr(torch, each.value)) for each in MemoryFormat]


def geometries(count):
    """Dense permutations, with gaps, zero strides and arbitrary strides on size-1 dimensions mixed in."""
    rng = random.Random(0)
    for _ in range(count):
        rank = rng.choice([0, 1, 2, 3, 4, 4, 4, 5, 5])
        shape = [rng.choices([0, 1, 2, 3], [1, 12, 8, 8])[0] for _ in range(rank)]
        order = rng.choice(
            [rng.sample(range(rank), rank), range(rank)[::-1], [1, *range(rank - 1, 1, -1), 0]]
        )
        strides, stride = [0] * rank, 1
        for dim in order if rank > 1 else range(rank):
            stride *= rng.choices([1, 2], [9, 1])[0]
            strides[dim] = rng.choices([stride, 0, rng.randrange(7)], [12, 1, 2])[0]
            stride *= max(shape[dim], 1)
        yield strided(tuple(shape), tuple(strides), F32), torch.empty_strided(shape, strides)


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)


def test_contiguity_and_extent_equal_pytorchs():
    for layout, tensor in geometries(3000):
        assert layout.reach * 4 == tensor.untyped_storage().nbytes()
        assert layout.dense == torch.ops.aten.is_non_overlapping_and_dense(tensor)
        for ours, theirs in FORMATS:
            assert is_contiguous(layout, ours) == tensor.is_contiguous(memory_format=theirs), (layout, ours)


def test_inferred_format_equals_pytorchs():
    seen = set()
    for layout, tensor in geometries(5000):
        suggested = suggest_memory_format(layout)
        seen.add(suggested)
        for ours, theirs in FORMATS[2:]:
            assert (suggested is ours) == torch.ops.aten.is_strides_like_format(tensor, theirs), layout
    assert len(seen) == 3


def test_new_layouts_equal_pytorchs():
    for layout, tensor in geometries(3000):
        for ours, theirs in FORMATS:
            want = outcome(torch.empty_like, tensor, memory_format=theirs)
            got = outcome(like, layout, F32, ours)
            assert got == want if isinstance(want, str) else got.strides == want.stride(), (layout, ours)


def test_broadcasting_equals_that_of_pytorchs_copy():
    rng = random.Random(1)
    for layout, tensor in geometries(2000):
        shape = tuple(rng.choice([size, size, size, 1, 3]) for size in (2, *layout.shape))[rng.randrange(3) :]
        want = outcome(torch.empty(shape).copy_, tensor)
        got = outcome(layout.broadcast_to, shape)
        if isinstance(want, str):
            assert got == want
        else:
            assert got.byte_strides == strided(shape, tensor.expand(shape).stride(), F32).byte_strides


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((2, 2), (4, 1), 0),
        ((2, 2), (4, 1), 1),
        ((6,), (1,), 0),
        ((0, 9), (9, 1), 50),
        ((), (), 6),
        ((2,), (1,), -1),
    ],
)
def test_bounds_equal_pytorchs(shape, strides, offset):
    want = outcome(torch.empty(6).as_strided, shape, strides, offset)
    got = outcome(strided(shape, strides, F32).check_bounds, offset, 24)
    assert got == (want if isinstance(want, str) else None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: contiguous((1,) * (MAX_DIMS + 1), F32), "at most 64 dimensions"),
        (lambda: contiguous((2,) * 100_000, F32), "at most 64 dimensions"),
        (lambda: contiguous((2, -1), F32), "negative dimension -1"),
        (lambda: contiguous((2**40, 2**40), F32), "overflowed"),
        (lambda: strided((3,), (2**62,), F32), "overflowed"),
        (lambda: strided((3,), (-1,), F32), "Negative strides"),
        (lambda: strided((3, 3), (1,), F32), "mismatch in length"),
        (lambda: in_format((3,), F32, MemoryFormat.PRESERVE), "unsupported memory format"),
    ],
)
def test_impossible_layouts_are_refused(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


def test_equal_layouts_are_one_object():
    assert contiguous((2, 3), F32) is strided((2, 3), (3, 1), F32, neg=False)
