"""The kernel at which the host's operators on watched tensors arrive: see Note [Watched tensors]."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from npurt import Span, current_runtime
from npusim.torch._backend import pinned, transfers
from npusim.torch._compat import private as dispatcher
from npusim.torch._namespaces import devices, private
from npusim.torch._namespaces.tracing import call_for_program, untraced
from npusim.torch._ops import immediate, indexing

# Operators that look at an argument's shape and never at its values, though their schema cannot say so.
_SHAPE_ONLY = """
    _has_same_storage_numel _new_zeros_with_same_feature_meta _unsafe_view empty_like full_like is_pinned
    is_same_size is_set_to new_empty new_empty_strided new_full new_ones new_zeros ones_like rand_like
    randint_like randn_like record_stream unsafe_split unsafe_split_with_sizes zeros_like
"""
# Operators that leave all the work to an indexed one, which says better what is touched.
_DELEGATING = "embedding index_put_"
_RESIZING = ("resize_", "resize_as_")
_OVERWRITING = ("copy_", "fill_", "zero_")
_COPYING = ("clone", "_to_copy", "_pin_memory")


class _Effects(NamedTuple):
    """`arguments` are those whose values an operator touches: position, name, and whether it writes."""

    name: str
    arguments: tuple[tuple[int, str, bool], ...]
    needs_values: bool


@untraced
def touch(tensor: torch.Tensor, write: bool, name: str) -> None:
    """The host is about to read or write a CPU tensor, which may be in pinned memory."""
    if tensor.numel() and pinned.is_watched(tensor):
        with dispatcher.no_torch_function():
            transfers.view_of(tensor).touch(write, name)


def require_values(tensor: torch.Tensor, name: str) -> None:
    if not current_runtime().data and (devices.is_ours(tensor.device) or pinned.is_valueless(tensor)):
        raise immediate.no_data(name)


def read_values(tensor: torch.Tensor, name: str) -> None:
    """The host is about to take a tensor's values out of torch."""
    touch(tensor, False, name)
    require_values(tensor, name)


def watch(keys: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Report what an operator touches, and run it."""
    effects = _effects(op)
    keys = keys.remove(dispatcher.WATCH_KEY)
    if effects is None or _involves_device(args, kwargs):
        # The operators that this one calls come here in their turn, and the copy planner checks a transfer.
        return call_for_program(private.builtin_redispatch(op), keys, *args, **kwargs)
    name = effects.name
    if name in _RESIZING:
        return _resize(op, *args, **kwargs)
    if isinstance(out := kwargs.get("out"), torch.Tensor) and not out.numel() and pinned.is_watched(out):
        # C++ would resize it without an operator, and has no pinned allocator to do so with.
        result = op(*args, **{**kwargs, "out": out.new_empty(0)})
        return out.resize_(result.shape).copy_(result)

    operands = [
        (tensor, write)
        for position, argument, write in effects.arguments
        for tensor in _tensors(args[position] if position < len(args) else kwargs.get(argument))
    ]
    _report(name, operands, args)
    if any(pinned.is_valueless(tensor) for tensor, _ in operands[name in _OVERWRITING :]):
        if name in _COPYING:
            return op.redispatch(keys, *args, **kwargs)
        return _run_without_values(op, effects, operands, args, kwargs)
    if name in _OVERWRITING and pinned.is_valueless(args[0]):
        pinned.regain_values(args[0])
    with dispatcher.unwatched():
        return call_for_program(private.builtin_call(op), *args, **kwargs)


@untraced
def _report(name: str, operands: list[tuple[torch.Tensor, bool]], args: tuple[Any, ...]) -> None:
    if name == "copy_" and args[0].is_set_to(args[1]):
        return
    if f"aten::{name}" in indexing.INDEXED:
        _touch_indexed(*operands[0], name, args)
        operands = operands[1:]
    for tensor, write in operands:
        touch(tensor, write, name)


def _run_without_values(
    op: Any,
    effects: _Effects,
    operands: list[tuple[torch.Tensor, bool]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Whatever is computed from no values has none. A copy moves no bytes, so offloading works at any size."""
    if effects.needs_values:
        raise immediate.no_data(effects.name.replace("_local_scalar_dense", "item()"))
    if effects.name == "copy_" and not (torch.is_grad_enabled() and args[1].requires_grad):
        result = args[0]
    else:
        with dispatcher.unwatched():
            result = op(*args, **kwargs)
    for tensor in (*_tensors(result), *(tensor for tensor, write in operands if write)):
        pinned.lose_values(tensor)
    return result


def _touch_indexed(tensor: torch.Tensor, write: bool, name: str, args: tuple[Any, ...]) -> None:
    """The host may use some rows of a table while copies fill others."""
    with dispatcher.plain_dispatch(), dispatcher.no_torch_function():
        view = transfers.view_of(tensor)
        host_work = view.storage.runtime.host_work
        for allocation, region in view.spans():
            if tensor.dim() and host_work.may_race(allocation, write):
                dim, index = (args[1], args[2]) if isinstance(args[1], int) else (0, args[1])
                region = indexing.touched(f"aten::{name}", view.layout, region.start, dim, index)
            host_work.access(Span(allocation, region), write, name)


@cache
def _effects(op: Any) -> _Effects | None:
    """None for an operator that touches no values itself."""
    schema = private.schema_of(op)
    namespace, _, name = schema.name.partition("::")
    if name in _RESIZING:
        return _Effects(name, (), False)
    if namespace == "aten" and name in (*_SHAPE_ONLY.split(), *_DELEGATING.split()):
        return None
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return None
    arguments = [
        (position, argument.name, argument.alias_info is not None and argument.alias_info.is_write)
        for position, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type)
    ]
    if namespace == "c10d" and name.endswith("_") and name != "broadcast_":
        # A collective leaves its result in its first argument, and does not declare so. A broadcast's root reads.
        arguments[0] = (*arguments[0][:2], True)
    # Indexing has this tag for the sake of masks.
    shaped_by_values = torch.Tag.dynamic_output_shape in op.tags and name != "index"
    return _Effects(name, tuple(arguments), shaped_by_values or torch.Tag.data_dependent_output in op.tags)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _involves_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if (device := kwargs.get("device")) is not None and device.type != "cpu":
        return True
    return any(not tensor.is_cpu for value in (*args, *kwargs.values()) for tensor in _tensors(value))


def _resize(op: Any, tensor: torch.Tensor, like: Any, **kwargs: Any) -> torch.Tensor:
    """A pinned tensor that grows moves to a larger pinned block."""
    shape = like.shape if isinstance(like, torch.Tensor) else torch.Size(like)
    needed = (int(tensor.storage_offset()) + shape.numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        tensor.untyped_storage().resize_(needed)
    with dispatcher.unwatched():
        resized: torch.Tensor = op(tensor, like, **kwargs)
    return resized
