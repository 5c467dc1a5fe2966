"""Calls that write memory which they also read: refused where PyTorch refuses, and otherwise reported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from npusim._layout import overlap
from npusim._tensors import copying
from npusim.torch._backend import storage
from npusim.torch._ops import indexing
from npusim.torch._ops.call import Call
from npusim.torch._ops.operator import Operator, Options


def is_sensitive(operator: Operator) -> bool:
    """Others either allow it, as `addmm_` and `cumsum_` do, or document nothing."""
    return (
        operator.elementwise
        or operator.foreach
        or indexing.is_indexed(operator)
        or operator.base == "aten::cat"
    )


def check(operator: Operator, args: Sequence[Any], options: Options) -> None:
    """Judge a call of a sensitive operator that writes to one of its arguments."""
    if operator.foreach:
        # The lists often slice one flat buffer, so only the tensors that meet in one element are compared.
        lists = [
            value for value in args if type(value) is list and value and isinstance(value[0], torch.Tensor)
        ]
        for written, *read in zip(*lists, strict=True):
            shared = [other for other in read if other.untyped_storage() is written.untyped_storage()]
            if shared:
                sources = [storage.view_of(other) for other in shared]
                copying.check_elementwise(storage.view_of(written), sources, operator.base)
        return
    arguments = Call(operator, args, options).arguments
    views = [argument.view for argument in arguments if not argument.written]
    for destination in (argument.view for argument in arguments if argument.written):
        if operator.elementwise:
            copying.check_elementwise(destination, views, operator.base)
            continue
        for view in views:
            if view.storage is destination.storage:
                status = overlap.overlap_status(
                    destination.layout, destination.address, view.layout, view.address
                )
                overlap.refuse_overlap(status, allow_full=False)
