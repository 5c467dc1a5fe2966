"""`torch.accelerator`, `torch.Stream` and `torch.Event`: the spelling that names no device type."""

from __future__ import annotations

from typing import Any

import torch

from npusim import memory
from npusim._layout import dtypes
from npusim._simulation import streams
from npusim.torch._namespaces import devices, patching, private, random
from npusim.torch._namespaces import streams as torch_streams


def install() -> None:
    torch.Stream = torch_streams.Stream  # type: ignore[misc, assignment]
    torch.Event = torch_streams.AnyEvent  # type: ignore[misc, assignment]
    for module in (torch.accelerator, torch.accelerator.graphs):
        vars(module)["Graph"] = patching.refusal("torch.accelerator.Graph")
    private.replace_accelerator_bindings(
        getDeviceIndex=devices.current_device,
        setDeviceIndex=devices.set_device,
        exchangeDevice=devices.exchange_device,
        maybeExchangeDevice=devices.exchange_device,
        getDeviceCapability=_capability,
        getDefaultGenerator=random.generator,
        getStream=torch_streams.current_stream,
        setStream=streams.set_stream,
        synchronizeDevice=streams.synchronize,
        isAllocatorInitialized=lambda: True,
        emptyCache=memory.empty_cache,
        emptyHostCache=memory.host_empty_cache,
        getDeviceStats=memory.memory_stats_as_nested_dict,
        resetAccumulatedStats=memory.reset_accumulated_memory_stats,
        resetPeakStats=memory.reset_peak_memory_stats,
        getMemoryInfo=memory.mem_get_info,
        setAllocatorSettings=memory._set_allocator_settings,
    )


def _capability(index: int) -> dict[str, Any]:
    shared = (getattr(torch, dtype.name, None) for dtype in dtypes.ALL if not dtype.is_quantized)
    return {"supported_dtypes": {dtype for dtype in shared if isinstance(dtype, torch.dtype)}}
