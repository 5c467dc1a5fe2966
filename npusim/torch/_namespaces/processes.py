"""`DataLoader`, and child processes."""

from __future__ import annotations

import multiprocessing.spawn
from collections.abc import Callable
from typing import Any

import torch

from npusim.torch._children import ChildSetUp
from npusim.torch._namespaces import devices, host_access, patching, private


def _share(original: Callable[..., Any], held: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if devices.is_ours(held.device):
        patching.refuse("sharing device memory between processes")
    host_access.touch_storage(held, False, "moving to shared memory")
    return original(held, *args, **kwargs)


def install(spelling: str) -> None:
    for name in private.SHARING_METHODS:
        patching.wrap(torch.UntypedStorage, name)(_share)

    # A loader's own pinning thread would allocate at moments that the wall clock chooses.
    private.pin_batches_in_consumer()

    # A spawned child imports the script again, and with it torch_npu or whatever else needs a device.
    @patching.wrap(multiprocessing.spawn, "get_preparation_data")
    def prepare(original: Callable[..., Any], name: str) -> Any:
        return {**original(name), "npusim": ChildSetUp(spelling)}
