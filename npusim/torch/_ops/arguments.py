"""One pass over a call's arguments gives its signature, its spans, and the arguments of the CPU's kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from npurt import Span
from npusim.torch._backend import generators, storage
from npusim.torch._compat import private

if TYPE_CHECKING:
    from npurt import Runtime
    from npusim.torch._ops.operator import Operator

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_PLAIN = frozenset({type(None), bool, str, torch.dtype, torch.memory_format, torch.layout, torch.device})
_BUILT_IN = _PLAIN | {int, float, list}


def gather(
    arguments: Iterable[Any], runtime: Runtime, operator: Operator, signature: list[Any], spans: list[Span]
) -> list[Any]:
    """Return the arguments with aliases in place of device tensors, and add to `signature` and `spans`.

    Calls with equal signatures share a plan. Numbers that cannot change a shape count only by type and rough size,
    since an optimizer's change at every step. There is one span for each device tensor that has elements.
    """
    values = []
    loose = operator.shaped_by_tensors
    for value in arguments:
        kind = type(value)
        if kind is _Tensor or kind is _Parameter or (kind not in _BUILT_IN and _is_quiet_subclass(value)):
            memory = getattr(value.untyped_storage(), "simulated", None)
            if memory is None or memory.runtime is not runtime or (allocation := memory.allocation) is None:
                values.append(_unusual_tensor(value, signature, spans))
                continue
            key: tuple[Any, ...] = private.data_ptr(value), value.size(), value.stride(), value.dtype
            if operator.sees_lazy_bits and (value.is_conj() or value.is_neg()):
                key += value.is_conj(), value.is_neg()
            operand = allocation.mapping.cache.get(key)
            if operand is None:
                if not value.numel():
                    values.append(_unusual_tensor(value, signature, spans))
                    continue
                operand = allocation.mapping.cache[key] = storage.operand_of(storage.view_of(value))
            signature += operand.layout, memory.place
            spans.append(Span(allocation, operand.region))
            value = operand.alias
        elif kind in _PLAIN:
            signature += kind, value
        elif kind is int:
            signature += kind, (0 <= value < 128 or _magnitude(value)) if loose else value
        elif kind is float:
            signature += kind, (0.0 <= value < 128.0 or _magnitude(value)) if loose else repr(value)
        elif kind is list:
            signature += kind, len(value)
            value = gather(value, runtime, operator, signature, spans)
        elif isinstance(value, _Tensor):
            # A subclass must not see our questions as calls by the program.
            with private.no_torch_function():
                (value,) = gather((value,), runtime, operator, signature, spans)
        elif isinstance(value, torch.Generator):
            signature += torch.Generator, generators.original(value).device
        else:
            signature += kind, repr(value)
        values.append(value)
    return values


def _is_quiet_subclass(value: object) -> bool:
    return isinstance(value, _Tensor) and not torch.overrides.has_torch_function_unary(value)


def _magnitude(number: float) -> object:
    """Enough of a number to tell whether it overflows a dtype, which is an error at the call."""
    return (number < 0, math.frexp(number)[1]) if math.isfinite(number) else repr(number)


def _unusual_tensor(tensor: torch.Tensor, signature: list[Any], spans: list[Span]) -> torch.Tensor | None:
    """A tensor that is on the host, or empty, or not yet in this simulation."""
    if not storage.is_simulated(tensor.device):
        signature += storage.layout_of(tensor), tensor.device
        # Hardware takes the value at the call, so later changes must not reach the task.
        return tensor.clone()
    view = storage.view_of(tensor)
    signature += view.layout, view.storage.place
    spans += view.spans()
    return storage.alias_of(view) if view.storage.has_data and not view.storage.private else None
