"""numpy and safetensors, which reach a pinned tensor's memory by its address."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from npurt import current_runtime
from npusim import _host_array as host_array
from npusim._host_array import HostArray
from npusim._host_array.lookahead import Lookahead
from npusim._tensors.storage import View
from npusim.torch._backend import pinned
from npusim.torch._compat import importing
from npusim.torch._namespaces import host_operators, patching

Array = np.ndarray[Any, Any]

# These return a view if they can, as a plain array whose uses nothing would see.
_CONVERTERS = ("asanyarray", "asarray", "ascontiguousarray", "from_dlpack", "frombuffer")


def install() -> None:
    # numba knows numpy's functions by identity, once it has compiled anything.
    if "numba.np.arrayobj" not in sys.modules:
        for name in _CONVERTERS:
            patching.replace_builtin(np, name, _keeping_the_watch(getattr(np, name)))
    importing.after_import("safetensors.torch", _watch_safetensors)


def watched(array: Array) -> Array:
    """An array that reports its accesses if it lies in pinned memory."""
    if isinstance(array, HostArray):
        return array
    runtime = current_runtime()
    found = runtime.memory.find_pinned(array.__array_interface__["data"][0])
    return array if found is None else host_array.watch(array, runtime, found.allocation)


def _keeping_the_watch(original: Callable[..., Array]) -> Callable[..., Array]:
    def convert(*args: Any, **kwargs: Any) -> Array:
        source: Any = args[0] if args else None
        if isinstance(source, list | tuple):
            if source and isinstance(source[0], HostArray):
                args = ([_read(each) for each in source], *args[1:])
        elif _is_pinned(source) and not _in_npusim(sys._getframe(1).f_globals.get("__name__")):
            array = source if isinstance(source, HostArray) else source.numpy()
            view = original(array.view(np.ndarray), *args[1:], **kwargs)
            if np.may_share_memory(view, array):
                # A buffer's reader, such as `file.write`, calls no hook.
                part = Lookahead(sys._getframe(1)).once_made(view, original.__name__)
                if part is None:
                    return watched(view)
                _read(watched(part))
                return view
            # Copy again, since the report lets due tasks run.
            args = (_read(array), *args[1:])
        return original(*args, **kwargs)

    return convert


def _is_pinned(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return isinstance(source, HostArray)
    if isinstance(source, torch.Tensor):
        return pinned.is_watched(source)
    # The native API's tensor.
    return isinstance(source, View) and source.storage.pinned


def _in_npusim(module: object) -> bool:
    return str(module).startswith("npusim.")


def _read(value: Any) -> Any:
    return value.copy("K") if isinstance(value, HostArray) else value


def _watch_safetensors() -> None:
    def save(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors.values() if isinstance(tensors, dict) else ():
            if isinstance(tensor, torch.Tensor):
                host_operators.read_values(tensor, "saving with safetensors")
        return original(tensors, *args, **kwargs)

    for name in ("save", "save_file"):
        patching.wrap(sys.modules["safetensors.torch"], name)(save)
