"""Tensor factories: `pin_memory=True`, devices with no index, and tensors that alias pinned memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import handle_torch_function

from npurt import current_runtime
from npusim.torch._backend import pinned, storage
from npusim.torch._namespaces import devices, host_operators, patching, private

Factory = Callable[..., torch.Tensor]

_FILLED = """
    arange bartlett_window blackman_window eye full full_like hamming_window hann_window kaiser_window
    linspace logspace normal ones ones_like rand rand_like randint randint_like randn randn_like randperm
    range scalar_tensor tril_indices triu_indices zeros zeros_like
"""
_UNFILLED = "empty empty_like empty_permuted empty_strided"
_FILLED_METHODS = "new_full new_ones new_tensor new_zeros"
_UNFILLED_METHODS = "new_empty new_empty_strided"
_FROM_DATA = "as_tensor asarray tensor"
_ALIASING = "from_dlpack from_numpy frombuffer"

# Offloading buffers are as large as the model, while a small pinned tensor may be read by the host alone.
_LARGEST_FILL_WITHOUT_DATA = 1 << 20


def install() -> None:
    groups: list[tuple[Any, str, Callable[[Factory], Factory]]] = [
        (torch, _FILLED, _filled),
        (torch.fft, "fftfreq rfftfreq", _filled),
        (torch, _UNFILLED, _unfilled),
        (torch.Tensor, _FILLED_METHODS, _filled),
        (torch.Tensor, _UNFILLED_METHODS, _unfilled),
        (torch, _FROM_DATA, _from_data),
        (torch, _ALIASING, _aliasing),
        (torch.utils.dlpack, "from_dlpack", _aliasing),
    ]
    for owner, names, wrap in groups:
        for name in names.split():
            factory = wrap(getattr(owner, name))
            if owner is not torch.Tensor and wrap is not _aliasing:
                factory = _overridable(factory, by_subclass=name.endswith("_like"))
            patching.replace_builtin(owner, name, factory)
    for name in ("new", "new_tensor"):
        patching.wrap(torch.Tensor, name)(_new)
    private.replace_legacy_type_check(_of_its_type)


def _of_its_type(value: Any) -> Any:
    """The legacy constructors and types tell a tensor's device from its dispatch keys, and do not know ours."""
    if isinstance(value, torch.Tensor) and pinned.is_watched(value):
        return torch.empty(0, dtype=value.dtype, device="cpu")
    return value


def _new(original: Factory, like: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args and _is_pinned_array(args[0]):
        host_operators.touch(torch.from_numpy(args[0]), False, original.__name__)
    return original(_of_its_type(like), *args, **kwargs)


def _is_pinned_array(data: object) -> bool:
    return isinstance(data, np.ndarray) and pinned.holds_array(data)


def _overridable(inner: Factory, by_subclass: bool) -> Factory:
    """Modes and subclasses look for the function that they know by name, which is the wrapper."""

    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        first = args[0] if by_subclass and args else None
        if private.has_torch_function(first) or private.has_function_mode():
            handled: torch.Tensor = handle_torch_function(factory, (first,), *args, **kwargs)
            return handled
        return inner(*args, **kwargs)

    return factory


def _placing(original: Factory, make_pinned: Callable[..., torch.Tensor]) -> Factory:
    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs:
            if "device" in kwargs:
                kwargs["device"] = devices.resolve(kwargs["device"])
            if kwargs.get("pin_memory"):
                del kwargs["pin_memory"]
                requires_grad = kwargs.pop("requires_grad", False)
                return make_pinned(*args, **kwargs).requires_grad_(requires_grad)
        return original(*args, **kwargs)

    return factory


def _filled(original: Factory) -> Factory:
    def make_pinned(*args: Any, **kwargs: Any) -> torch.Tensor:
        if not current_runtime().data:
            shape = _on_meta(original, args, kwargs)
            if shape.nbytes > _LARGEST_FILL_WITHOUT_DATA:
                result = pinned.empty(shape.shape, shape.stride(), shape.dtype)
                pinned.lose_values(result)
                return result
        return pinned.copy_of(original(*args, **kwargs))

    return _placing(original, make_pinned)


def _unfilled(original: Factory) -> Factory:
    """Nothing is written: a recycled block keeps its last owner's bytes, and a huge one costs no memory."""

    def make_pinned(*args: Any, **kwargs: Any) -> torch.Tensor:
        shape = _on_meta(original, args, kwargs)
        return pinned.empty(shape.shape, shape.stride(), shape.dtype)

    return _placing(original, make_pinned)


def _on_meta(original: Factory, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """The shape, strides and dtype of a pinned tensor that a factory is asked for."""
    like = args[0] if args and isinstance(args[0], torch.Tensor) else kwargs.get("input")
    device = kwargs.get("device") or (torch.get_default_device() if like is None else like.device)
    pinned.check_pinnable(torch.device(device))
    return original(*args, **{**kwargs, "device": "meta"})


def _from_data(original: Factory) -> Factory:
    """torch reads an array's memory directly, so one in pinned memory is handed over as a watched tensor."""
    placed = _placing(original, lambda *args, **kwargs: pinned.copy_of(original(*args, **kwargs)))
    copies = original is torch.tensor

    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        if args and _is_pinned_array(args[0]):
            source = torch.from_numpy(args[0])
            if copies:
                host_operators.touch(source, False, "torch.tensor")
            else:
                args = (source, *args[1:])
        return placed(*args, **kwargs)

    return factory


def _aliasing(original: Factory) -> Factory:
    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = original(*args, **kwargs)
        if not devices.is_ours(tensor.device):
            return pinned.watch_if_pinned(tensor)
        # Its address means something only in this simulation, which the tensor may outlive.
        storage.simulated(tensor.untyped_storage())
        return tensor

    return factory
