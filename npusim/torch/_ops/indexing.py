"""Indexed operators, which touch only the indexed elements of one argument.

Which those are is known only when the task runs, and matters only if the checker finds a conflict with the
whole tensor. So the task keeps a copy of its indices, and the elements are worked out on demand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from npurt import Region, current_runtime, regions
from npusim._layout import Layout
from npusim.torch._compat import private
from npusim.torch._ops.call import Argument, Call
from npusim.torch._ops.execution import Kernel
from npusim.torch._ops.operator import Operator

Select = Callable[[torch.Tensor, int, Any], torch.Tensor]
"""Picks from a tensor, given `dim` and the indices, the elements that an operator touches."""


def _advanced(tensor: torch.Tensor, dim: int, indices: list[torch.Tensor | None]) -> torch.Tensor:
    return tensor[tuple(slice(None) if index is None else index for index in indices)]


def _slices(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return _advanced(tensor, 0, [*[None] * (dim % tensor.dim()), index.flatten()])


def _elements(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return tensor.gather(dim, index.long())


def _flat(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return tensor.take(index)


_SELECTS: dict[str, Select] = {
    f"aten::{name}": select
    for select, names in (
        (_advanced, "index _index_put_impl_"),
        (_slices, "index_select index_add_ index_copy_ index_fill_ index_reduce_ embedding_renorm_"),
        (_slices, "_embedding_bag _embedding_bag_forward_only"),
        (_elements, "gather scatter_ scatter_add_ scatter_reduce_"),
        (_flat, "take put_"),
    )
    for name in names.split()
}
INDEXED = frozenset(_SELECTS)
_MASKS = (torch.bool, torch.uint8)


def is_indexed(operator: Operator) -> bool:
    return operator.base in INDEXED


def target_of(call: Call) -> Argument | None:
    """The argument that is indexed, unless the call touches all of it or none."""
    if not is_indexed(call.operator):
        return None
    target = call.arguments[0]
    return target if target.view.layout.numel > 1 else None


def touched(base: str, layout: Layout, address: int, dim: int, index: Any) -> Region:
    """The bytes that an indexed operator touches of a layout at an address, given valid indices on the CPU."""
    select, shape, width = _SELECTS[base], list(layout.shape), layout.itemsize
    if select is _slices:
        # Whole rows are runs of bytes, and need no address for each element.
        for inner in reversed(range(dim % len(shape) + 1, len(shape))):
            if layout.byte_strides[inner] == width:
                width, shape[inner] = width * shape[inner], 1
    # One dimension at a time, from an expanded range, so that the cost follows the indices and not the table.
    addresses: Any = address
    with private.plain_dispatch(), private.no_torch_function():
        for axis, (size, stride) in enumerate(zip(shape, layout.byte_strides, strict=True)):
            steps = (torch.arange(size, device="cpu") * stride).view(-1, *[1] * (len(shape) - axis - 1))
            addresses = addresses + select(steps.expand(shape), dim, index)
        return regions.scattered(addresses.numpy(), width)


def settling(
    kernel: Kernel,
    operator: Operator,
    layout: Layout,
    footprint: regions.Indexed,
    /,
    *values: Any,
    **options: Any,
) -> Any:
    """Run a task's kernel and, once that has accepted the indices, settle the footprint on a copy of them."""
    named = operator.named(values, options)
    given = named["index"] if "index" in named else named["indices"]
    kept = (
        [None if part is None else part.clone() for part in given] if type(given) is list else given.clone()
    )
    result = kernel(*values, **options)
    footprint.settle(
        partial(touched, operator.base, layout, footprint.bound.start, named.get("dim", 0), kept)
    )
    return result


def index(launch: Kernel, tensor: torch.Tensor, indices: list[torch.Tensor | None], **options: Any) -> Any:
    """`x[indices]`."""
    return launch(tensor, _on_device(tensor, _without_masks(tensor, indices)), **options)


def index_put(
    launch: Kernel, tensor: torch.Tensor, indices: list[torch.Tensor | None], values: Any, *flags: bool
) -> Any:
    """`x[indices] = values`. One mask and one value make a masked fill, for which the host need not wait.

    On CUDA that takes a value on the host; with other indices, such a value goes up by a blocking copy.
    """
    given = [index for index in indices if index is not None]
    accumulates = bool(flags) and flags[0]
    fills = not accumulates and len(given) == 1 and given[0].dtype in _MASKS
    if isinstance(values, torch.Tensor):
        fills = fills and values.numel() == 1
        if current_runtime().profile.platform == "cuda":
            fills = fills and values.is_cpu
            if fills:
                values = values.reshape(())
            elif not values.dim() and not tensor.is_cpu:
                values = values.to(tensor.device)
    if not fills:
        indices = _without_masks(tensor, indices)
    return launch(tensor, _on_device(tensor, indices), values, *flags)


def _without_masks(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Turn masks into indices, as hardware does. For a mask on the device, the host has to wait."""
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            expanded.append(index)
            continue
        for axis, size in enumerate(index.shape):
            dim = len(expanded) + axis
            if dim >= tensor.dim() or size != tensor.shape[dim]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} at index {axis} does not match the shape "
                    f"of the indexed tensor {list(tensor.shape)} at index {dim}"
                )
        expanded += index.nonzero().unbind(1)
    return expanded


def _on_device(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Indices from the host go up by a blocking copy, as on hardware."""
    if tensor.is_cpu and any(index is not None and not index.is_cpu for index in indices):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    home = tensor.device
    return [index if index is None or index.device == home else index.to(home) for index in indices]
