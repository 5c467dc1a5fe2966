"""See the host's reads and writes of pinned memory, and report them to the checker.

Operators are seen by `host_operators.watch`. Here are the few methods that reach memory without one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from npurt import current_runtime
from npusim import _patches
from npusim.torch._backend import pinned
from npusim.torch._compat import kernels
from npusim.torch._namespaces import arrays, storages
from npusim.torch._namespaces.host_operators import read_values, require_values, touch, watch


def install() -> None:
    kernels.register_watch_kernel(watch)
    kernels.register_pinning_kernels(pin=_pin_memory, is_pinned=_is_pinned)
    _patches.wrap("torch.Tensor.tolist")(partial(_read, "tolist"))
    _patches.wrap("torch.Tensor.__reduce_ex__")(partial(_read, "pickling"))
    _patches.wrap("torch.Tensor.__deepcopy__")(_deepcopy)
    _patches.wrap("torch.Tensor.numpy")(_numpy)
    # numpy makes a plain array of what this returns, and later reads of that are not seen. So this counts as
    # the read. The functions of numpy that may take only a view are patched in `arrays`.
    _patches.wrap("torch.Tensor.__array__")(partial(_read, "conversion to an array"))
    _patches.wrap("torch.Tensor.set_")(_set)
    for name in ("apply_", "map_", "map2_"):
        _patches.wrap(f"torch.Tensor.{name}")(partial(_apply, name))
    _patches.wrap("torch.UntypedStorage.__iter__")(_iterate_storage)
    _patches.wrap("torch.UntypedStorage.fill_")(_fill_storage)
    _patches.wrap("torch.UntypedStorage.copy_")(_copy_storage)


def touch_storage(held: torch.UntypedStorage, name: str, *, write: bool) -> None:
    """The host is about to read or write all of a storage, which may be in pinned memory."""
    if pinned.holds(held):
        touch(storages.bytes_of(held), write, name)


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    result = pinned.copy_of(tensor)
    runtime = current_runtime()
    runtime.host_work.spend("pin_memory", runtime.profile.timing.host_ns(result.nbytes), result.nbytes)
    return result


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return pinned.holds(tensor.untyped_storage())


def _read(name: str, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    read_values(tensor, name)
    return original(tensor, *args, **kwargs)


def _apply(name: str, original: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> Any:
    for operand in args[:-1]:
        read_values(operand, name)
    touch(tensor, True, name)
    return original(tensor, *args)


def _iterate_storage(original: Callable[..., Any], held: torch.UntypedStorage) -> Any:
    touch_storage(held, "iteration", write=False)
    return original(held)


def _fill_storage(original: Callable[..., Any], held: torch.UntypedStorage, value: int) -> Any:
    touch_storage(held, "fill_", write=True)
    return original(held, value)


def _deepcopy(original: Callable[..., Any], tensor: torch.Tensor, memo: dict[Any, Any]) -> Any:
    touch(tensor, False, "deepcopy")
    copied = original(tensor, memo)
    if pinned.is_valueless(tensor):
        pinned.lose_values(copied)
    return copied


def _numpy(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    require_values(tensor, "numpy()")
    array = original(tensor, *args, **kwargs)
    return arrays.watched(array) if pinned.is_watched(tensor) else array


def _set(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = original(tensor, *args, **kwargs)
    return pinned.watch_if_pinned(result) if type(result) in (torch.Tensor, torch.nn.Parameter) else result


def _copy_storage(original: Callable[..., Any], target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(source, torch.UntypedStorage) and target.device.type == source.device.type == "cpu":
        touch_storage(source, "copy_", write=False)
        touch_storage(target, "copy_", write=True)
    return original(target, source, *args, **kwargs)
