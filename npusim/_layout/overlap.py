"""Whether elements share memory: PyTorch's quick verdicts, and exact answers where it gives up."""

import enum
from functools import lru_cache

from npurt import regions
from npusim._layout.strided import CACHED_LAYOUTS, Layout


class InternalOverlap(enum.Enum):
    NO = enum.auto()
    YES = enum.auto()
    TOO_HARD = enum.auto()


class Overlap(enum.Enum):
    NO = enum.auto()
    FULL = enum.auto()
    PARTIAL = enum.auto()
    TOO_HARD = enum.auto()


def internal_overlap(layout: Layout) -> InternalOverlap:
    """PyTorch's `has_internal_overlap`, which recognises only an expanded dimension."""
    if layout.dense:
        return InternalOverlap.NO
    if any(size > 1 and not stride for size, stride in zip(layout.shape, layout.strides, strict=True)):
        return InternalOverlap.YES
    return InternalOverlap.TOO_HARD


def overlap_status(a: Layout, a_address: int, b: Layout, b_address: int) -> Overlap:
    """PyTorch's `get_overlap_status` for two views of one storage, which judges only dense ones."""
    if not a.numel or not b.numel:
        return Overlap.NO
    if not a.dense or not b.dense:
        return Overlap.TOO_HARD
    if a_address == b_address and a.nbytes == b.nbytes:
        return Overlap.FULL if a.strides == b.strides else Overlap.PARTIAL
    if a_address < b_address + b.nbytes and b_address < a_address + a.nbytes:
        return Overlap.PARTIAL
    return Overlap.NO


def refuse_internal_overlap(layout: Layout) -> None:
    if internal_overlap(layout) is InternalOverlap.YES:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def refuse_overlap(status: Overlap, *, allow_full: bool = True) -> None:
    """`assert_no_partial_overlap`, or `assert_no_overlap` for operators that cannot work in place."""
    if status is Overlap.PARTIAL or (status is Overlap.FULL and not allow_full):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


@lru_cache(CACHED_LAYOUTS)
def overlaps_itself(layout: Layout) -> bool:
    """Exactly whether two elements of a layout lie at one address."""
    if layout.dense:
        return False
    if layout.numel > layout.reach:
        return True
    # Take the dimensions from the innermost out. If the block of those so far has no collision, the next one
    # makes one just when the block meets one of its own later repeats.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1:
            block = regions.strided(0, 1, shape, strides)
            repeats = regions.strided(stride, 1, (size - 1, *shape), (stride, *strides))
            if regions.overlaps(block, repeats):
                return True
            shape = (size, *shape)
            strides = (stride, *strides)
    return False


def share_bytes(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Exactly whether two views touch a common byte."""
    return bool(a.numel and b.numel) and regions.overlaps(a.region_at(a_address), b.region_at(b_address))


def coincide(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Whether each element of one view occupies the same bytes as its counterpart in the other."""
    return (
        a_address == b_address
        and a.itemsize == b.itemsize
        and a.shape == b.shape
        and a.byte_strides == b.byte_strides
    )
