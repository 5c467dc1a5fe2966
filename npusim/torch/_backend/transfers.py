"""`copy_`, `to`, `item` and their kin: adapters from torch tensors to the copy planner."""

from __future__ import annotations

from functools import cache

import torch

from npurt import HOST, Runtime, current_runtime
from npusim._layout import Layout, MemoryFormat, like
from npusim._tensors import copying
from npusim._tensors.storage import Storage, View
from npusim.torch._backend import pinned, storage
from npusim.torch._compat import private

_empty_strided = torch.empty_strided


@cache
def simulated_format(memory_format: torch.memory_format) -> MemoryFormat:
    return MemoryFormat(str(memory_format).removeprefix("torch."))


def view_of(tensor: torch.Tensor) -> View:
    """Any tensor with memory, on the device or on the host, as the copy planner describes it."""
    if not tensor.is_cpu:
        return storage.view_of(tensor)
    if private.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    held, layout, offset = tensor.untyped_storage(), storage.layout_of(tensor), int(tensor.storage_offset())
    layout.check_bounds(offset, held.nbytes())
    memory = pinned.block_of(held)
    if memory is None:
        memory = Storage.foreign(current_runtime(), private.storage_data_ptr(held), held.nbytes(), held)
        # The pinned allocator can tell which block a transfer uses only from the block's own address.
        memory.tracked = not memory.start
    return View(memory, layout, offset)


def copy_(dst: torch.Tensor, src: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if src.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if not dst.is_meta:
        _copy(dst, view_of(dst), view_of(src), non_blocking)
    return dst


def _copy(dst: torch.Tensor, target: View, source: View, non_blocking: bool) -> None:
    copying.copy(target, source, non_blocking)
    if not source.storage.has_data and dst.is_cpu:
        pinned.lose_values(dst)


def to_copy(
    src: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    runtime = current_runtime()
    if src.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if src.layout != torch.strided or layout not in (None, torch.strided):
        raise runtime.refuse("sparse tensors on the device")
    new_dtype = storage.simulated_dtype(dtype or src.dtype)
    new_format = simulated_format(memory_format or torch.preserve_format)
    if device is None:
        index = src.get_device()
    elif device.type == "cpu":
        index = HOST
    elif storage.is_simulated(device):
        index = storage.index_of(device)
    else:
        return _empty_on(like(storage.layout_of(src), new_dtype, new_format), device)
    source = view_of(src)
    dtype_only = device is None and layout is None
    new_layout, in_pinned = copying.destination(
        runtime, source.layout, source.storage.device, index, new_dtype, new_format, non_blocking, dtype_only
    )
    if index != HOST:
        return _copied_to_device(source, runtime, new_layout, index, non_blocking)
    if in_pinned or pin_memory:
        result = pinned.empty(new_layout.shape, new_layout.strides, storage.torch_dtype(new_dtype))
    else:
        result = _empty_on(new_layout, torch.device("cpu"))
    _copy(result, view_of(result), source, non_blocking)
    return result


def clone(src: torch.Tensor, *, memory_format: torch.memory_format | None = None) -> torch.Tensor:
    source = storage.view_of(src)
    layout = like(
        source.layout, source.layout.dtype, simulated_format(memory_format or torch.preserve_format)
    )
    return _copied_to_device(source, source.storage.runtime, layout, source.storage.device, False)


def _copied_to_device(
    source: View, runtime: Runtime, layout: Layout, index: int, non_blocking: bool
) -> torch.Tensor:
    result = storage.allocate(runtime, layout, index)
    copying.copy(View(storage.simulated(result.untyped_storage()), layout), source, non_blocking)
    return result


def _empty_on(layout: Layout, device: torch.device) -> torch.Tensor:
    return _empty_strided(
        layout.shape, layout.strides, dtype=storage.torch_dtype(layout.dtype), device=device
    )


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    runtime = current_runtime()
    allocation = storage.allocation_of(tensor)
    if allocation is not None:
        runtime.memory.record_stream(
            allocation, runtime.devices.stream_with_id(stream.device_index, stream.stream_id)
        )


def format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    """`npu_format_cast`: the tensor itself if no bytes have to move."""
    view = view_of(tensor)
    result = copying.format_cast(view, acl_format)
    return tensor if result is view else storage.tensor_of(result)


def get_format(tensor: torch.Tensor) -> int:
    return int(copying.get_format(view_of(tensor)))
