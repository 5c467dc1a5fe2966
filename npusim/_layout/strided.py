"""The layout of a strided tensor, with the facts that follow from it worked out once."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from functools import lru_cache

from npurt import Region, regions
from npusim._layout.dtypes import dtype as DType

Shape = tuple[int, ...]

MAX_DIMS = 64  # numpy's limit, and that of PyTorch's operators
MAX_BYTES = 2**63 - 1
CACHED_LAYOUTS = 8192


class Layout:
    """Shape, strides in elements, dtype, and the lazy conjugate and negative bits. Never changed once made.

    Get one from `strided` or `contiguous`, which return the same object for the same values. A layout can thus
    hash by identity, which makes it a cheap key for caches. But their table is bounded, so two equal layouts
    may now and then be different objects.
    """

    __slots__ = (
        "byte_strides",
        "conj",
        "contiguous",
        "dense",
        "dims",
        "dtype",
        "extent",
        "itemsize",
        "nbytes",
        "neg",
        "numel",
        "reach",
        "shape",
        "strides",
    )

    def __init__(self, shape: Shape, strides: Shape, dtype: DType, conj: bool, neg: bool) -> None:
        self.shape = shape = tuple(map(operator.index, shape))
        self.strides = strides = tuple(map(operator.index, strides))
        _check_geometry(shape, strides)
        self.dtype = dtype
        self.conj = conj
        self.neg = neg
        self.itemsize: int = dtype.itemsize
        self.numel = math.prod(shape)
        self.nbytes = self.numel * self.itemsize
        # A stride that is never stepped along may be anything, even too large for numpy.
        self.byte_strides = tuple(
            stride * self.itemsize if size > 1 and self.numel else 0
            for size, stride in zip(shape, strides, strict=True)
        )
        steps = [(stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1]
        #: The elements from the first to the last, gaps included.
        self.reach = 1 + sum(stride * (size - 1) for stride, size in steps) if self.numel else 0
        if max(self.nbytes, self.reach * self.itemsize, *shape, *strides) > MAX_BYTES:
            raise RuntimeError(
                f"Storage size calculation overflowed with sizes={list(shape)} and strides={list(strides)}"
            )
        #: Row-major with no gaps.
        self.contiguous = not self.numel or packed(reversed(steps))
        #: A permutation of a contiguous layout: PyTorch's "non-overlapping and dense".
        self.dense = self.contiguous or packed(sorted(steps))
        #: The bytes touched, as the pattern of a region that starts at the first element.
        self.extent, self.dims = regions.pattern(self.itemsize, shape, self.byte_strides)

    def __repr__(self) -> str:
        bits = ", conj" * self.conj + ", neg" * self.neg
        return f"Layout({self.shape}, {self.strides}, {self.dtype.name}{bits})"

    def region_at(self, address: int) -> Region:
        """The bytes of a view with this layout whose first element is at an address."""
        return Region(address, address + self.extent, self.dims)

    def restrided(self, shape: Shape, strides: Shape) -> Layout:
        """The same kind of element in another geometry."""
        return strided(shape, strides, self.dtype, self.conj, self.neg)

    def resolved(self) -> Layout:
        """The same geometry with no lazy bits."""
        return strided(self.shape, self.strides, self.dtype)

    def row_major(self) -> Layout:
        """The contiguous layout of the same shape and kind of element."""
        return self.restrided(self.shape, contiguous_strides(self.shape))

    def broadcast_to(self, shape: Shape) -> Layout:
        """The layout that a copy into `shape` reads. Raises PyTorch's errors if there is none."""
        if shape == self.shape:
            return self
        joint = broadcast_shapes(shape, self.shape)
        if joint != shape:
            raise RuntimeError(
                f"output with shape {list(shape)} doesn't match the broadcast shape {list(joint)}"
            )
        added = len(shape) - len(self.shape)
        own = (1,) * added + self.shape
        strides = (0,) * added + self.strides
        return self.restrided(
            shape, tuple(stride if a == b else 0 for a, b, stride in zip(shape, own, strides, strict=True))
        )

    def check_bounds(self, offset: int, storage_nbytes: int) -> None:
        """Raise unless a view that starts `offset` elements into a storage ends inside it."""
        if offset < 0:
            raise RuntimeError(f"Tensor: invalid storage offset {offset}")
        needed = (offset + self.reach) * self.itemsize
        if self.numel and needed > storage_nbytes:
            raise RuntimeError(
                f"setStorage: sizes {list(self.shape)}, strides {list(self.strides)}, "
                f"storage offset {offset}, and itemsize {self.itemsize} requiring a storage size of {needed} "
                f"are out of bounds for storage of size {storage_nbytes}"
            )


def _check_geometry(shape: Shape, strides: Shape) -> None:
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"a tensor has at most {MAX_DIMS} dimensions, but {len(shape)} were asked for")
    if len(shape) != len(strides):
        raise RuntimeError(f"mismatch in length of strides and shape: {list(strides)} and {list(shape)}")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    if min(strides, default=0) < 0:
        raise RuntimeError(f"Negative strides are not supported, got strides: {list(strides)}")


def packed(steps: Iterable[tuple[int, int]]) -> bool:
    """Whether (stride, size) pairs, innermost first, tile memory with no gap. Size-1 dimensions are free."""
    expected = 1
    for stride, size in steps:
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


_intern = lru_cache(CACHED_LAYOUTS)(Layout)


def strided(shape: Shape, strides: Shape, dtype: DType, conj: bool = False, neg: bool = False) -> Layout:
    """The layout with this geometry, given as tuples of ints. Raises RuntimeError if it is impossible."""
    return _intern(shape, strides, dtype, conj, neg)


def contiguous_strides(shape: Shape) -> Shape:
    """Row-major strides. As in PyTorch, an empty dimension counts as one of size 1."""
    strides = [1] * len(shape)
    # A shape with too many dimensions is refused later. Until then, the cap keeps its strides from growing huge.
    for dim in range(min(len(shape), MAX_DIMS) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


@lru_cache(CACHED_LAYOUTS)
def contiguous(shape: Shape, dtype: DType) -> Layout:
    """The row-major layout of a shape."""
    return strided(shape, contiguous_strides(shape), dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    joint: Shape = ()
    for shape in shapes:
        rank = max(len(joint), len(shape))
        pairs = list(zip((1,) * (rank - len(joint)) + joint, (1,) * (rank - len(shape)) + shape, strict=True))
        for dim, (a, b) in reversed(list(enumerate(pairs))):
            if a != b and 1 not in (a, b):
                raise RuntimeError(
                    f"The size of tensor a ({a}) must match the size of tensor b ({b}) "
                    f"at non-singleton dimension {dim}"
                )
        joint = tuple(b if a == 1 else a for a, b in pairs)
    return joint
