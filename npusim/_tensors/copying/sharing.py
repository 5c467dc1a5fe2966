"""Operands that share memory: what is refused, what is reported, and how the rest is still carried out."""

from collections.abc import Iterable

import numpy as np

from npusim._kernels import CopyKernel
from npusim._layout import Layout, overlap
from npusim._tensors.storage import Array, View

_MAX_ROWS = 16_384


def same_data(dst: View, src: View) -> bool:
    """Whether two views are the same in every respect, so that a copy has nothing to do."""
    a = dst.layout
    b = src.layout
    return (
        dst.storage is src.storage
        and dst.offset == src.offset
        and (a.shape, a.strides, a.dtype, a.conj, a.neg) == (b.shape, b.strides, b.dtype, b.conj, b.neg)
    )


def share_bytes(a: View, b: View) -> bool:
    """Exactly whether two views touch a common byte, through one storage or through two that alias."""
    if a.storage is not b.storage and (
        a.storage.allocation is not b.storage.allocation or not a.storage.address
    ):
        return False
    return overlap.share_bytes(a.layout, a.address, b.layout, b.address)


def refuse_partial_overlap(dst: View, src: View, checked: str = "dense") -> None:
    """Raise where PyTorch would. It compares views of one storage only if both are `checked`: dense or contiguous."""
    if dst.storage is not src.storage:
        return
    a = dst.layout
    b = src.layout
    if checked == "contiguous" and (
        not (a.contiguous and b.contiguous) or (dst.address, a.nbytes) == (src.address, b.nbytes)
    ):
        return
    overlap.refuse_overlap(overlap.overlap_status(a, dst.address, b, src.address))


def in_place(dst: View, src: View) -> bool:
    """Whether each element is read from the very bytes that it is written to, which is safe in any order."""
    return overlap.coincide(dst.layout, dst.address, src.layout.broadcast_to(dst.layout.shape), src.address)


def repeats_own_slice(dst: View, src: View) -> bool:
    """Whether a copy broadcasts one slice of its destination, as `x[:] = x[0]` does.

    That slice is written with the values that it has, so the order of the elements does not matter.
    """
    a = dst.layout
    b = src.layout.broadcast_to(a.shape)
    if (a.dtype, a.conj, a.neg) != (b.dtype, b.conj, b.neg):
        return False
    distance = src.address - dst.address
    for stride, source_stride, size in sorted(
        zip(a.byte_strides, b.byte_strides, a.shape, strict=True), reverse=True
    ):
        if source_stride == 0 and stride:
            distance -= min(max(distance // stride, 0), size - 1) * stride
        elif source_stride != stride:
            return False
    return distance == 0


def _describe(view: View) -> str:
    return f"shape {view.layout.shape}, strides {view.layout.strides}, offset {view.offset}"


def report_shared(dst: View, src: View, name: str) -> None:
    dst.storage.acting_runtime().report(
        "overlap",
        f"{name} writes memory that it also reads, so the result depends on the order of the elements "
        f"(destination: {_describe(dst)}; source: {_describe(src)})",
        fix="clone() the source first",
    )


def report_self_overlap(dst: View, name: str) -> None:
    dst.storage.acting_runtime().report(
        "overlap",
        f"{name} writes several elements to one address, so the result depends on their order "
        f"(destination: {_describe(dst)})",
        fix="write to a tensor whose elements are distinct, such as a clone()",
    )


def check_elementwise(dst: View, sources: tuple[View, ...] | list[View], name: str) -> None:
    """Check an elementwise operator's output against its inputs, which must broadcast to it."""
    check_destination(dst.layout)
    for src in sources:
        refuse_partial_overlap(dst, src)
    if not dst.layout.dense and overlap.overlaps_itself(dst.layout):
        report_self_overlap(dst, name)
    for src in sources:
        if src is not dst and share_bytes(dst, src) and not in_place(dst, src):
            report_shared(dst, src, name)


def check_destination(layout: Layout) -> None:
    if not layout.dense:
        overlap.refuse_internal_overlap(layout)


def from_snapshot(kernel: CopyKernel, dst: Array, src: Array) -> bool | None:
    """A `Guard` that reads the whole source before it writes anything."""
    return kernel(dst, src.copy())


def row_by_row(kernel: CopyKernel, dst: Array, src: Array) -> bool:
    """A `Guard` for a copy whose result depends on order: rows go in order of address, as in a simple loop.

    That gives values as wrong as hardware's can be, and the same ones on every run. Very many rows go in
    batches, to bound the time spent in Python.
    """
    # Of the writes along an expanded dimension only the last survives.
    last = tuple(slice(None) if stride else slice(-1, None) for stride in dst.strides)
    order = np.argsort([-stride for stride in dst.strides], kind="stable")
    dst, src = (np.atleast_1d(array[(*last, ...)].transpose(order).squeeze()) for array in (dst, src))
    pieces: Iterable[tuple[int, ...] | slice] = np.ndindex(dst.shape[:-1])
    if dst.size > _MAX_ROWS * dst.shape[-1]:
        step = -(-len(dst) // _MAX_ROWS)
        pieces = (slice(start, start + step) for start in range(0, len(dst), step))
    return sum(bool(kernel(dst[piece], src[piece].copy())) for piece in pieces) > 0
