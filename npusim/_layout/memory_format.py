"""Memory formats: requests for how a new tensor's dimensions are ordered in memory.

A tensor does not remember its format. It is inferred from strides, which is ambiguous where sizes are 1;
`suggest_memory_format` settles those cases as PyTorch does.
"""

import enum
from collections.abc import Sequence
from functools import lru_cache

from npusim._layout.dtypes import dtype as DType
from npusim._layout.strided import CACHED_LAYOUTS, Layout, Shape, contiguous, packed, strided


class MemoryFormat(enum.Enum):
    """The values are the names under which `torch` publishes the formats."""

    CONTIGUOUS = "contiguous_format"
    PRESERVE = "preserve_format"
    CHANNELS_LAST = "channels_last"
    CHANNELS_LAST_3D = "channels_last_3d"

    __hash__ = object.__hash__  # Enum's own hash is a Python call, and these are keys of hot caches.

    def __repr__(self) -> str:
        return f"npusim.{self.value}"

    __str__ = __repr__


# The dimensions of each channels-last format, innermost first.
_ORDERS = {MemoryFormat.CHANNELS_LAST: (1, 3, 2, 0), MemoryFormat.CHANNELS_LAST_3D: (1, 4, 3, 2, 0)}


def _order(memory_format: MemoryFormat) -> Shape:
    if not isinstance(memory_format, MemoryFormat):
        raise TypeError(f"memory_format must be a memory format such as channels_last, not {memory_format!r}")
    if memory_format is MemoryFormat.PRESERVE:
        raise RuntimeError("unsupported memory format Preserve: there is no tensor to take a format from")
    return _ORDERS[memory_format]


def in_format(shape: Shape, dtype: DType, memory_format: MemoryFormat) -> Layout:
    """The layout of a new tensor, as `torch.empty(shape, memory_format=...)` gives it."""
    if memory_format is MemoryFormat.CONTIGUOUS:
        return contiguous(shape, dtype)
    order = _order(memory_format)
    if len(shape) != len(order):
        raise RuntimeError(f"required rank {len(order)} tensor to use {memory_format.value} format")
    return dense_in_order(shape, order, dtype)


def dense_in_order(shape: Shape, order: Sequence[int], dtype: DType) -> Layout:
    """A layout with no gaps. `order` lists its dimensions from the innermost out."""
    strides = [0] * len(shape)
    stride = 1
    for dim in order:
        strides[dim] = stride
        stride *= shape[dim]
    return strided(shape, tuple(strides), dtype)


@lru_cache(CACHED_LAYOUTS)
def like(layout: Layout, dtype: DType, memory_format: MemoryFormat = MemoryFormat.PRESERVE) -> Layout:
    """The layout that `empty_like`, `clone` and `to` give: dense, with no lazy bits."""
    if memory_format is not MemoryFormat.PRESERVE:
        return in_format(layout.shape, dtype, memory_format)
    return strided(layout.shape, layout.strides if layout.dense else _strides_without_gaps(layout), dtype)


def _strides_without_gaps(layout: Layout) -> Shape:
    """Dense strides that keep the order of the layout's own."""
    shape = layout.shape
    order = memory_order(shape, [layout.strides])
    dense = [0] * len(shape)
    stride = 1
    for dim in order:
        dense[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(dense)


def memory_order(shape: Shape, operands: list[Shape]) -> list[int]:
    """The dimensions from innermost to outermost, given the strides of each operand.

    PyTorch's comparison of two dimensions is not transitive, so only its own insertion sort gives its order.
    """

    def belongs_outside(a: int, b: int) -> bool | None:
        """The first operand that tells the two dimensions apart decides. None if none does."""
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = belongs_outside(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is False:
                break
    return order


def is_contiguous(layout: Layout, memory_format: MemoryFormat = MemoryFormat.CONTIGUOUS) -> bool:
    """`Tensor.is_contiguous`. A layout with sizes of 1 can be contiguous in several formats at once."""
    if memory_format is MemoryFormat.CONTIGUOUS or memory_format is MemoryFormat.PRESERVE:
        return layout.contiguous
    order = _order(memory_format)
    return len(layout.shape) == len(order) and packed((layout.strides[d], layout.shape[d]) for d in order)


def suggest_memory_format(layout: Layout) -> MemoryFormat:
    """The format that a layout most likely came from. Ambiguous layouts count as contiguous."""
    for memory_format, order in _ORDERS.items():
        if len(layout.shape) == len(order) and _strides_rise(layout, order):
            return memory_format
    return MemoryFormat.CONTIGUOUS


def _strides_rise(layout: Layout, order: Shape) -> bool:
    """Whether each dimension in `order` steps over all those before it. Gaps are allowed."""
    shape = layout.shape
    strides = layout.strides
    channel_stride = strides[1]
    if not layout.numel or not channel_stride:
        return False
    covered = 0
    for dim in order:
        # If the batch has only one channel's stride to step over, every other size is 1 and tells nothing.
        if strides[dim] < covered or (dim == 0 and covered == channel_stride):
            return False
        covered = strides[dim] * shape[dim]
    return True
