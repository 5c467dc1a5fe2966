"""numpy and safetensors, which reach a pinned tensor's memory by its address."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from npurt import current_runtime
from npusim import _host_array as host_array
from npusim import _patches
from npusim._host_array import HostArray
from npusim._host_array.lookahead import Lookahead
from npusim._tensors.storage import View
from npusim.torch._backend import pinned
from npusim.torch._compat import importing
from npusim.torch._namespaces import host_operators

Array = np.ndarray[Any, Any]

# These return a view if they can, as a plain array whose uses nothing would see.
_CONVERTERS = ("asanyarray", "asarray", "ascontiguousarray", "from_dlpack", "frombuffer")


def install() -> None:
    # Once numba has compiled anything, it has stored numpy's original functions and would not know ours.
    if "numba.np.arrayobj" not in sys.modules:
        for name in _CONVERTERS:
            _patches.replace_function(f"numpy.{name}", _watching_pinned_memory(getattr(np, name)))
    importing.after_import("safetensors.torch", _watch_safetensors)


def watched(array: Array) -> Array:
    """An array that reports its accesses if it lies in pinned memory."""
    if isinstance(array, HostArray):
        return array
    runtime = current_runtime()
    found = runtime.memory.find_pinned(array.__array_interface__["data"][0])
    return array if found is None else host_array.watch(array, runtime, found.allocation)


def _watching_pinned_memory(original: Callable[..., Array]) -> Callable[..., Array]:
    """Adapt one of numpy's converters: its views of pinned memory are watched, and its copies are reads."""

    def convert(*args: Any, **kwargs: Any) -> Array:
        source: Any = args[0] if args else None
        if isinstance(source, list | tuple):
            if source and isinstance(source[0], HostArray):
                return original([_read(each) for each in source], *args[1:], **kwargs)
        elif _is_pinned(source):
            caller = sys._getframe(1)
            if not _is_npusim(caller):
                return _convert_pinned(original, caller, args, kwargs)
        return original(*args, **kwargs)

    return convert


def _convert_pinned(
    original: Callable[..., Array], caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Array:
    source, *other_args = args
    array = source if isinstance(source, HostArray) else source.numpy()
    result = original(array.view(np.ndarray), *other_args, **kwargs)
    if not np.may_share_memory(result, array):
        # The result is a copy, so this is a read. Reporting it can run tasks that write the array, so the copy
        # is made again afterwards.
        return original(_read(array), *other_args, **kwargs)
    # Code that reads the view as a buffer, such as `file.write`, calls no method of it that could report the
    # read. So look at what the caller's expression is about to do with the view.
    about_to_be_read = Lookahead(caller).once_made(result, original.__name__)
    if about_to_be_read is None:
        return watched(result)
    _read(watched(about_to_be_read))
    return result


def _is_pinned(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return isinstance(source, HostArray)
    if isinstance(source, torch.Tensor):
        return pinned.is_watched(source)
    # The native API's tensor.
    return isinstance(source, View) and source.storage.pinned


def _is_npusim(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("npusim.")


def _read(value: Any) -> Any:
    """Report a read of a watched array, and return a plain copy. Anything else is returned as it is."""
    return value.copy("K") if isinstance(value, HostArray) else value


def _watch_safetensors() -> None:
    def save(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors.values() if isinstance(tensors, dict) else ():
            if isinstance(tensor, torch.Tensor):
                host_operators.read_values(tensor, "saving with safetensors")
        return original(tensors, *args, **kwargs)

    for name in ("save", "save_file"):
        _patches.wrap(f"safetensors.torch.{name}")(save)
