"""Every private PyTorch name that the patches of its Python interface rely on.

tests/torch_api/test_canaries.py pins the behaviour of each. The backend's are in `npusim.torch.private`.
"""

from __future__ import annotations

import ctypes
import gc
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device
from torch.utils.data import dataloader
from torch.utils.data._utils.pin_memory import pin_memory as pin_batch

from npusim.torch._compat import private

BuiltinStream = torch._C.Stream
BuiltinEvent = torch._C.Event
register_device_module = torch._register_device_module
has_torch_function = torch._C._has_torch_function_unary
has_function_mode = torch._C._is_torch_function_mode_enabled
scalar_tensor = private.bindings.scalar_tensor
tracing_state = torch._C._get_tracing_state
set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
# An operator's call and its `redispatch`, with no frame of Python's round them.
builtin_call = attrgetter("_op")
builtin_redispatch = attrgetter("_handle.redispatch_boxed")
# The methods of a storage that hand it to another process.
SHARING_METHODS = ("_share_cuda_", "_share_fd_cpu_", "_share_filename_cpu_")
# The factories to which `with torch.device(...)` hands its device.
_device_constructors: set[object] = torch.utils._device._device_constructors()

# The private functions that programs do call, and that need a driver or a compiler.
DRIVER_CALLS = {
    "torch.cuda": ("_compile_kernel",),
    "torch.cuda.nvtx": ("_device_range_end", "_device_range_start"),
}

# These skip the watch kernel, for speed. Alias and detach must: subclasses are made from what they return,
# which is possible only while Python has not seen it.
_COMMON_VIEWS = frozenset(
    f"aten::{name}" for name in ("alias", "as_strided", "detach", "select", "slice", "transpose", "view")
)

# A library's kernels are withdrawn when it dies.
_aten = torch.library.Library("aten", "IMPL")
_c10d = torch.library.Library("c10d", "IMPL")
_every_namespace = torch.library.Library("_", "IMPL")


def new_stream(cls: type, device_index: int, stream_id: int) -> Any:
    return BuiltinStream.__new__(
        cls, stream_id=stream_id, device_index=device_index, device_type=int(private.DEVICE_TYPE)
    )


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def schema_of(op: Any) -> Any:
    return op._schema


def register_replacement(original: object, replacement: object) -> None:
    """Add a replacement to those tables of torch's that know the original by identity."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)
    if any(original is each for each in _device_constructors):
        _device_constructors.add(replacement)
    allowed_when_lazy: list[object] = torch.nn.UninitializedParameter._allowed_methods  # type: ignore[attr-defined]
    if original in allowed_when_lazy:
        allowed_when_lazy.append(replacement)


def register_autocast_kernels(policies: Mapping[str, Callable[..., Any]]) -> None:
    """Under autocast, send each named operator to `policy(op, *args, **kwargs)`, with autocast turned off."""
    keys = torch._C.DispatchKeySet(private.Key.AutocastPrivateUse1)

    def kernel(policy: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys), private.no_torch_function():
            return policy(op, *args, **kwargs)

    _every_namespace.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in policies.keys() & cuda_autocast_operators():
        op = private.overload(f"aten::{name}").call
        _aten.impl(name, partial(kernel, policies[name], op), "AutocastPrivateUse1")


def cuda_autocast_operators() -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def register_watch_kernel(kernel: Callable[..., Any]) -> None:
    """Send the operators on a watched tensor to `kernel(keys, op, *args, **kwargs)`, composite ones aside."""

    def by_name(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return kernel(keys, _aten_operator(name), *args, **kwargs)

    # The fallback alone would do, but that a fallback written in Python fails under a dispatch mode.
    _every_namespace.fallback(kernel, private.WATCH_KEY_NAME, with_keyset=True)
    for name in private.all_operator_names():
        if not name.startswith("aten::"):
            continue
        composite = private.has_kernel(name, "CompositeImplicitAutograd") and not private.has_kernel(
            name, "CPU"
        )
        if composite or name.partition(".")[0] in _COMMON_VIEWS:
            _aten.impl(name, torch.library.fallthrough_kernel, private.WATCH_KEY_NAME)
        else:
            _aten.impl(name, partial(by_name, name), private.WATCH_KEY_NAME, with_keyset=True)


@cache
def _aten_operator(name: str) -> Any:
    base, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def refuse_collectives(refusal: Callable[[str], Callable[..., Any]]) -> None:
    """Send each collective on the device's tensors to `refusal(name)`."""
    with warnings.catch_warnings(action="ignore"):  # that they override PyTorch's
        for name in private.all_operator_names():
            if name.startswith("c10d::") and private.has_kernel(name, "PrivateUse1"):
                _c10d.impl(name, refusal(name), "PrivateUse1")


def register_pinning_kernels(pin: Callable[..., torch.Tensor], is_pinned: Callable[..., bool]) -> None:
    with warnings.catch_warnings(action="ignore"):  # that they override PyTorch's
        _aten.impl("_pin_memory", pin, "CPU")
        _aten.impl("is_pinned", is_pinned, "CPU")


def replace_accelerator_bindings(**bindings: Callable[..., Any]) -> None:
    """`torch.accelerator` is a thin layer over these, whose C++ knows one stream and no allocator."""
    for name, replacement in bindings.items():
        if name != "getDefaultGenerator":  # new in torch 2.14
            getattr(torch._C, f"_accelerator_{name}")
        setattr(torch._C, f"_accelerator_{name}", replacement)


def replace_bindings(**bindings: Callable[..., Any]) -> None:
    """Supply functions of `torch._C` that only CUDA builds have, and that would reach the driver there."""
    for name, replacement in bindings.items():
        setattr(torch._C, f"_{name}", replacement)


def pin_batches_in_consumer() -> None:
    """Have a `DataLoader` pin each batch as it is taken, in the thread that takes it."""
    iterator: Any = dataloader._BaseDataLoaderIter
    start, take = iterator.__init__, iterator.__next__

    def __init__(self: Any, loader: Any) -> None:
        start(self, loader)
        self.pins_batches, self._pin_memory = self._pin_memory, False

    def __next__(self: Any) -> Any:
        batch = take(self)
        return pin_batch(batch) if self.pins_batches else batch

    iterator.__init__, iterator.__next__ = __init__, __next__


def device_module_internals(
    sleep: Callable[[int], None], exchange_device: Callable[[int], int], generator: Callable[..., Any]
) -> dict[str, Any]:
    """The private names that the rest of torch, and many test suites, look for in a device's module."""
    return {
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda call, **kwargs: call(),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda device: exchange_device(device),  # dynamo needs the two to differ
        "_sleep": sleep,
        "_get_generator": generator,
        "_get_rng_state_offset": lambda device=None: generator(device).get_offset(),
        "_set_rng_state_offset": lambda offset, device=None: generator(device).set_offset(offset),
    }


def guard_inductor(substitute: Callable[[list[Any]], Callable[..., Any] | None]) -> None:
    """Let `substitute`, given a graph's example inputs, supply what runs in the place of inductor's code."""
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    def __call__(self: Any, graph: Any, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        return substitute(inputs) or compile_graph(self, graph, inputs, *args, **kwargs)

    backend.__call__ = __call__


def prepare_dynamo() -> None:
    # After a graph break dynamo compiles whatever Python runs next, which would include our kernels.
    for package in ("npusim", "npurt", "numba"):
        torch._dynamo.trace_rules.add(package)
    # A compiled graph would make streams and events of the built-in types, which do nothing.
    utils: Any = torch._dynamo.utils
    utils.build_stream = lambda args, kwargs: torch.Stream(*args, **kwargs)
    utils.build_event = lambda args, kwargs: torch.Event(*args, **kwargs)


def wrap_truncated_normal(fill: Callable[..., torch.Tensor]) -> None:
    """Send `nn.init.trunc_normal_`, under whatever name it was imported, to `fill(original, *args)`."""
    torch.nn.init._no_grad_trunc_normal_ = partial(fill, torch.nn.init._no_grad_trunc_normal_)


def replace_legacy_type_check(stand_in: Callable[[object], object]) -> None:
    """Make `isinstance(value, torch.FloatTensor)` and its kin look at `stand_in(value)`."""
    metaclass = type(torch.FloatTensor)
    check = vars(metaclass)["__instancecheck__"]
    # A type written in C refuses assignment, so this goes to the dict behind its read-only view.
    (attributes,) = gc.get_referents(vars(metaclass))
    attributes["__instancecheck__"] = lambda kind, value: check(kind, stand_in(value))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(metaclass))


def translate_locations(translate: Callable[[str], str]) -> None:
    """Rename the device of each storage that `torch.load` restores."""
    restore = torch.serialization.default_restore_location
    torch.serialization.default_restore_location = lambda held, location: restore(held, translate(location))
