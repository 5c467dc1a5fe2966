"""Registers the simulated device with PyTorch, as a backend written in Python."""

from __future__ import annotations

from typing import Any

import torch

from npurt import ConfigError, OutOfMemoryError, current_runtime, instrument_every_runtime
from npusim._tensors.storage import Storage
from npusim.torch._autograd import engine, forward_streams
from npusim.torch._backend import generators, interrupts, storage
from npusim.torch._compat import private
from npusim.torch._ops import registry

# PyTorch refuses the name "cuda", but compares it before making it lower case. The canary tests watch this.
_NAMES = {"cuda": "CUDA", "npu": "npu"}
_UNNAMED = "privateuseone"


class _Hooks(private.BackendHooks):  # type: ignore[misc]
    # Built-in callables run no bytecode, so no signal handler can raise inside the C++ code that asks.
    is_available = is_built = staticmethod(True.__bool__)
    has_primary_context = staticmethod((-2).__lt__)


# C++ keeps only bare pointers to the hooks and the guard.
_registered: list[object] = []


def spelling() -> str | None:
    """The device type, "cuda" or "npu", once the backend is registered."""
    return private.backend_name() if _registered else None


def register(name: str) -> None:
    """Give PyTorch the device under a spelling. That can be done once in a process; a repeat does nothing."""
    if spelling() == name:
        return
    if private.backend_name() != _UNNAMED:
        raise ConfigError(
            f"PyTorch has room for one extra backend, and {private.backend_name()!r} has taken it: "
            f"npusim cannot add {name!r} in this process"
        )
    _rename(name)
    hooks, guard = _Hooks(), engine.DeviceGuard()
    _registered.extend((hooks, guard))
    private.register_hooks(hooks)
    private.register_device_guard(guard)
    registry.register()
    _patch_storages()
    private.replace_engine(engine.Engine())
    instrument_every_runtime(forward_streams.StreamChanges)
    interrupts.shield_handlers()
    torch.Generator = generators.Generator  # type: ignore[misc]
    # Programs recover from `torch.OutOfMemoryError`, whichever layer ran out.
    torch.OutOfMemoryError = torch.cuda.OutOfMemoryError = OutOfMemoryError  # type: ignore[misc, assignment]


def _rename(name: str) -> None:
    try:
        torch.utils.backend_registration.rename_privateuse1_backend(_NAMES[name])
    except RuntimeError as error:
        raise ConfigError(
            f"torch {torch.__version__} does not let a backend be named {name!r}; "
            "torch 2.13 and 2.14 are known to work"
        ) from error


def _patch_storages() -> None:
    """C++ has no allocator for the device, and crashes where a storage asks for one."""
    kind: Any = torch.UntypedStorage
    construct, resize, new = kind.__new__, kind.resize_, kind.new

    def __new__(cls: type[torch.UntypedStorage], *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or not storage.is_simulated(torch.device(device)):
            return construct(cls, *args, **options)
        index, contents = storage.index_of(torch.device(device)), args[0] if args else options.get("size", 0)
        if isinstance(contents, int):
            return _allocate(contents, index)
        on_host = construct(cls, contents)
        return _allocate(on_host.nbytes(), index).copy_(on_host)

    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        if not storage.is_simulated(self.device):
            return resize(self, size)
        storage.resize(self, size)
        return self

    def new_(self: torch.UntypedStorage) -> Any:
        return _allocate(0, self.device.index) if storage.is_simulated(self.device) else new(self)

    for name, patch in (("__new__", staticmethod(__new__)), ("resize_", resize_), ("new", new_)):
        setattr(kind, name, patch)


def _allocate(nbytes: int, index: int) -> torch.UntypedStorage:
    if nbytes < 0:
        raise RuntimeError(f"a storage cannot have {nbytes} bytes")
    return storage.storage_of(Storage.allocate(current_runtime(), nbytes, index))
