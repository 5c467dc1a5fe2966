"""Overlap verdicts: the quick ones against PyTorch, the exact ones against sets of bytes."""

import itertools
import random

import torch

from npusim._layout import dtypes, overlap, strided
from npusim._layout.overlap import InternalOverlap, Overlap


def random_layout(rng, dtype=dtypes.float32):
    rank = rng.randrange(4)
    shape = tuple(rng.choices([0, 1, 2, 3, 4], [1, 4, 8, 8, 4], k=rank))
    return strided(shape, tuple(rng.choice([0, 1, 1, 2, 3, 4, 5, 6, 9, 13]) for _ in range(rank)), dtype)


def addresses(layout, start=0):
    return [
        start + sum(i * stride for i, stride in zip(index, layout.byte_strides, strict=True))
        for index in itertools.product(*map(range, layout.shape))
    ]


def test_internal_overlap_equals_pytorchs_and_is_then_decided_exactly():
    rng, hard = random.Random(0), set()
    verdicts = [InternalOverlap.NO, InternalOverlap.YES, InternalOverlap.TOO_HARD]
    for _ in range(4000):
        layout = random_layout(rng)
        verdict = overlap.internal_overlap(layout)
        tensor = torch.empty_strided(layout.shape, layout.strides)
        assert verdict is verdicts[torch._debug_has_internal_overlap(tensor)]
        collides = len(set(addresses(layout))) < layout.numel
        assert overlap.overlaps_itself(layout) == collides, layout
        if verdict is InternalOverlap.TOO_HARD:
            hard.add(collides)
    assert hard == {False, True}


def test_shared_bytes_are_exact_across_item_sizes():
    rng = random.Random(1)
    for _ in range(4000):
        views = []
        for dtype in rng.choices([dtypes.uint8, dtypes.int16, dtypes.float32], k=2):
            views.append((random_layout(rng, dtype), rng.randrange(8) * dtype.itemsize))
        a, b = ({at + i for at in addresses(*view) for i in range(view[0].itemsize)} for view in views)
        assert overlap.share_bytes(*views[0], *views[1]) == bool(a & b), views


def test_status_of_dense_views():
    def status(a, a_offset, b, b_offset):
        a, b = (strided(*each, dtypes.uint8) for each in (a, b))
        return overlap.overlap_status(a, a_offset, b, b_offset)

    square, transposed, columns = ((2, 2), (2, 1)), ((2, 2), (1, 2)), ((2, 2), (4, 1))
    assert status(square, 0, square, 0) is Overlap.FULL
    assert status(square, 0, transposed, 0) is Overlap.PARTIAL
    assert status(square, 0, square, 3) is Overlap.PARTIAL
    assert status(square, 0, square, 4) is Overlap.NO
    assert status(square, 0, columns, 0) is Overlap.TOO_HARD
    assert status(((0, 2), (2, 1)), 0, columns, 0) is Overlap.NO
