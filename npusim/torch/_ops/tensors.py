"""Operators that make, view and resize tensors. They launch nothing, except to move a storage that grows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from npurt import current_runtime
from npusim._layout import Layout, contiguous_strides, in_format, strided
from npusim._tensors import copying
from npusim._tensors.storage import View
from npusim.torch._backend import storage, transfers
from npusim.torch._compat import private

_as_strided = private.kernel_for("aten::as_strided", "CPU")
_resize = private.kernel_for("aten::resize_", "CPU")
_set_storage = private.kernel_for("aten::set_.source_Storage_storage_offset", "CPU")


def empty(
    size: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any
) -> torch.Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    return _allocate(_formatted(tuple(size), dtype, memory_format), options)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> torch.Tensor:
    dtype = storage.simulated_dtype(options.get("dtype") or torch.get_default_dtype())
    return _allocate(strided(tuple(size), tuple(stride), dtype), options)


def zero_tensor(size: Sequence[int], **options: Any) -> torch.Tensor:
    """Autograd's stand-in for zeros, made of real ones."""
    return empty(size, **options).zero_()


@lru_cache(storage.CACHED_OPERANDS)
def _formatted(
    shape: tuple[int, ...], dtype: torch.dtype, memory_format: torch.memory_format | None
) -> Layout:
    simulated_format = transfers.simulated_format(memory_format or torch.contiguous_format)
    return in_format(shape, storage.simulated_dtype(dtype), simulated_format)


def _allocate(layout: Layout, options: dict[str, Any]) -> torch.Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return storage.allocate(current_runtime(), layout, storage.index_of(options["device"]))


def as_strided(tensor: torch.Tensor, size: Sequence[int], *geometry: Any) -> Any:
    """Every slice, transpose and expansion comes through here."""
    memory = getattr(tensor.untyped_storage(), "simulated", None)
    if memory is not None and memory.private:
        view = storage.view_of(tensor)
        viewed = copying.storage_for_view(view, tuple(size))
        if viewed is not view.storage:
            tensor = storage.tensor_of(View(viewed, view.layout, view.offset))
    return _as_strided(tensor, size, *geometry)


def resize_(
    tensor: torch.Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if memory_format is not None or tuple(size) != tensor.shape:
        layout = _formatted(tuple(size), tensor.dtype, memory_format)
        _make_room(tensor.untyped_storage(), int(tensor.storage_offset()), layout)
        _resize(tensor, size, memory_format=memory_format)
    return tensor


def set_storage(
    tensor: torch.Tensor,
    source: torch.UntypedStorage | torch.TypedStorage,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> torch.Tensor:
    held = source.untyped()
    if held.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on different '
            f'device "{held.device}".  This is no longer allowed; the devices must match.'
        )
    shape = (held.nbytes() // tensor.element_size(),) if size is None else tuple(size)
    layout = strided(shape, tuple(stride) or contiguous_strides(shape), storage.simulated_dtype(tensor.dtype))
    _make_room(held, offset, layout)
    _set_storage(tensor, held, offset, layout.shape, layout.strides)
    return tensor


def set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}")
    return set_storage(
        tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride()
    )


def set_nothing(tensor: torch.Tensor) -> torch.Tensor:
    return set_tensor(tensor, empty((0,), dtype=tensor.dtype, device=tensor.device))


def _make_room(held: torch.UntypedStorage, offset: int, layout: Layout) -> None:
    needed = offset * layout.itemsize + layout.extent
    if layout.numel and needed > held.nbytes():
        storage.resize(held, needed)


def can_share_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `tensor.data = other` is allowed. If it is not, `Module.to` makes new parameters and unties weights."""
    return all(
        (each.is_cpu or storage.is_simulated(each.device))
        and each.layout == torch.strided
        and not (each.is_quantized or each.is_nested)
        for each in (tensor, other)
    )
