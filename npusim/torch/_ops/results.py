"""From what a rehearsal returned to what the call returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from npusim._layout import Layout
from npusim.torch._ops import rehearsal, tensors
from npusim.torch._ops.call import Call
from npusim.torch._ops.operator import Options
from npusim.torch._ops.rehearsal import Outcome

Assemble = Callable[[list[torch.Tensor], Sequence[Any], Options], Any]
"""Makes a call's result from its new tensors, its arguments and its options."""
Resizes = list[tuple[str, Layout]]


def assembler(call: Call, outcome: Outcome) -> Assemble:
    """How to make the result of any call with this signature. It holds none of this call's tensors."""
    result = outcome.result
    if isinstance(result, (tuple, list)) and list(map(id, result)) == [id(new) for _, new in outcome.fresh]:
        kind = type(result)
        return lambda fresh, args, options: kind(fresh)
    return _part(result, call, outcome, itertools.count())


def _part(value: Any, call: Call, outcome: Outcome, positions: Iterator[int]) -> Assemble:
    if isinstance(value, (tuple, list)):
        kind, parts = type(value), [_part(item, call, outcome, positions) for item in value]
        return lambda fresh, args, options: kind([each(fresh, args, options) for each in parts])
    if not isinstance(value, torch.Tensor):
        return lambda fresh, args, options: value
    place = outcome.positions.get(id(value))
    if place is None:
        position = next(positions)
        return lambda fresh, args, options: fresh[position]
    name = call.arguments[place].name
    if name in call.options:
        return lambda fresh, args, options: options[name]
    index = call.operator.names.index(name)
    return lambda fresh, args, options: args[index]


def resizes(call: Call, outcome: Outcome) -> Resizes:
    """The outputs to which the rehearsal gave another shape, as happens to an empty `out=`."""
    return [
        (argument.name, rehearsal.layout_for(stand_in))
        for argument, stand_in in zip(call.arguments, outcome.stand_ins, strict=True)
        if argument.written and stand_in.shape != argument.view.layout.shape
    ]


def apply_resizes(named: Options, resizes: Resizes) -> None:
    for name, layout in resizes:
        tensor = named[name]
        held = tensor.untyped_storage()
        tensors.set_storage(tensor, held, tensor.storage_offset(), layout.shape, layout.strides)
