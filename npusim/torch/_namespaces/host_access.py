"""See the host's reads and writes of pinned memory, and report them to the checker.

Operators are seen by `host_operators.watch`. Here are the few methods that reach memory without one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from npurt import current_runtime
from npusim.torch._backend import pinned
from npusim.torch._compat import private as dispatcher
from npusim.torch._namespaces import arrays, patching, private
from npusim.torch._namespaces.host_operators import read_values, require_values, touch, watch


def install() -> None:
    private.register_watch_kernel(watch)
    private.register_pinning_kernels(pin=_pin_memory, is_pinned=_is_pinned)
    patching.wrap(torch.Tensor, "tolist")(partial(_read, "tolist"))
    patching.wrap(torch.Tensor, "__reduce_ex__")(partial(_read, "pickling"))
    patching.wrap(torch.Tensor, "__deepcopy__")(_deepcopy)
    patching.wrap(torch.Tensor, "numpy")(_numpy)
    # numpy drops the watch from what this returns. Its functions that may only take a view are in `arrays`.
    patching.wrap(torch.Tensor, "__array__")(partial(_read, "conversion to an array"))
    patching.wrap(torch.Tensor, "set_")(_set)
    for name in ("apply_", "map_", "map2_"):
        patching.wrap(torch.Tensor, name)(partial(_apply, name))
    patching.wrap(torch.UntypedStorage, "__iter__")(partial(_use_storage, False, "iteration"))
    patching.wrap(torch.UntypedStorage, "fill_")(partial(_use_storage, True, "fill_"))
    patching.wrap(torch.UntypedStorage, "copy_")(_copy_storage)
    patching.wrap(torch.UntypedStorage, "resize_")(_resize_storage)


def touch_storage(held: torch.UntypedStorage, write: bool, name: str) -> None:
    if pinned.holds(held):
        touch(_bytes_of(held), write, name)


def _resize_storage(original: Callable[..., Any], held: torch.UntypedStorage, nbytes: int) -> Any:
    if not hasattr(held, "pinned_block"):
        return original(held, nbytes)
    moved = pinned.new_storage(nbytes)
    kept = min(nbytes, held.nbytes())
    _bytes_of(moved)[:kept] = _bytes_of(held)[:kept]
    # PyTorch swaps the memory of two storages only if their sizes are equal or one is empty.
    dispatcher.swap_memory(held, torch.UntypedStorage(0))
    dispatcher.swap_memory(held, moved)
    held.pinned_block = moved.pinned_block  # type: ignore[attr-defined]
    return held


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


def _use_storage(write: bool, name: str, original: Callable[..., Any], held: Any, *args: Any) -> Any:
    touch_storage(held, write, name)
    return original(held, *args)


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
        touch_storage(source, False, "copy_")
        touch_storage(target, True, "copy_")
    return original(target, source, *args, **kwargs)


def _bytes_of(held: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(held)
