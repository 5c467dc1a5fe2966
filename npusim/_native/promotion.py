"""The dtype and the strides of an elementwise result, as PyTorch's TensorIterator chooses them."""

from collections.abc import Sequence
from functools import reduce

from npusim._layout import Layout, MemoryFormat, contiguous, dtypes, in_format, is_contiguous, like, strided
from npusim._layout.memory_format import dense_in_order, memory_order
from npusim._layout.strided import broadcast_shapes
from npusim._native.arguments import NUMBER_DTYPES

Operand = Layout | type
"""A tensor's layout, or the type of a Python number."""


def common_dtype(operands: Sequence[Operand]) -> dtypes.dtype:
    """The dtype that PyTorch computes in.

    Operands have three ranks: numbers, then 0-dim tensors, then tensors with dimensions. The highest rank
    decides, unless a lower one has a higher category: bool, then integer, then float, then complex.
    """
    tensors = [operand for operand in operands if isinstance(operand, Layout)]
    ranks = (
        [NUMBER_DTYPES[operand] for operand in operands if isinstance(operand, type)],
        [layout.dtype for layout in tensors if not layout.shape],
        [layout.dtype for layout in tensors if layout.shape],
    )
    return reduce(_promote_across_ranks, [reduce(dtypes.promote_types, rank) for rank in ranks if rank])


def _promote_across_ranks(low: dtypes.dtype, high: dtypes.dtype) -> dtypes.dtype:
    if dtypes.can_cast(low, high):
        return high
    if low.is_complex:
        return high.to_complex() if high.is_floating_point else low
    return dtypes.promote_types(high, low)


def result_layout(operands: Sequence[Operand], common: dtypes.dtype, dtype: dtypes.dtype) -> Layout:
    """A dense layout with dimensions ordered in memory as the operands' are. In a conflict, the first wins."""
    layouts = [
        _as_read(each, common) if isinstance(each, Layout) else contiguous((), common) for each in operands
    ]
    shape = broadcast_shapes(*(layout.shape for layout in layouts))
    if all(layout.shape == shape for layout in layouts):
        for memory_format in (MemoryFormat.CONTIGUOUS, MemoryFormat.CHANNELS_LAST):
            if all(is_contiguous(layout, memory_format) for layout in layouts):
                return in_format(shape, dtype, memory_format)
        if all(layout.dense and layout.strides == layouts[0].strides for layout in layouts):
            return strided(shape, layouts[0].strides, dtype)
    order = memory_order(shape, [layout.broadcast_to(shape).strides for layout in layouts])
    if order == sorted(order, reverse=True):
        return contiguous(shape, dtype)
    return dense_in_order(shape, order, dtype)


def _as_read(layout: Layout, common: dtypes.dtype) -> Layout:
    """PyTorch first copies an operand that needs converting, and it is the copy's strides that count."""
    return like(layout, common) if layout.dtype is not common or layout.conj or layout.neg else layout
