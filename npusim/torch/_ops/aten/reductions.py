"""Reductions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npurt import current_runtime
from npusim._tensors.launching import Use
from npusim._tensors.platforms import FLOAT8, WIDE_UNSIGNED, is_equal_unread
from npusim.torch._backend import storage
from npusim.torch._compat import private
from npusim.torch._ops.aten.shared import cuda_lacks
from npusim.torch._ops.spec import Arguments, Kernel, define, everywhere


def _equal(kernel: Kernel, first: Tensor, second: Tensor) -> Any:
    """Hardware compares, reduces, and reads the answer."""
    if first.device != second.device:
        return kernel(first, second)  # It raises the error for that.
    if first.shape != second.shape:
        return False
    return is_equal_unread(storage.view_of(first), storage.view_of(second)) or bool(
        torch.eq(first, second).all()
    )


def _reads_lengths(arguments: Arguments) -> bool:
    """The host checks that they add up."""
    return arguments.get("lengths") is not None and not arguments.get("unsafe", False)


def _segment_backward_uses(arguments: Arguments) -> dict[str, Use]:
    is_linear = arguments["reduce"] in ("sum", "mean")
    return dict.fromkeys(("data", "output"), Use.SHAPE_ONLY if is_linear else Use.READ)


define("_segment_reduce_backward", uses=_segment_backward_uses)
define("sum mean", is_one_kernel=True)
define("equal", takes_host_scalars=False, prepare=everywhere(_equal))
define("segment_reduce", waits_before={"cuda": _reads_lengths})
define("linalg_vector_norm", missing_kernel=cuda_lacks("abs_cuda", FLOAT8))
define("all", missing_kernel=cuda_lacks("and_cuda", WIDE_UNSIGNED, FLOAT8, "complex32"))
define("any", missing_kernel=cuda_lacks("or_cuda", WIDE_UNSIGNED, FLOAT8, "complex32"))


class _SharedAmongTies(torch.autograd.Function):
    """An extreme or a median of a whole tensor, whose gradient is shared among the elements that equal it.

    PyTorch's own derivative reads on the host whether the result is NaN, for every device but CUDA. This one
    takes the steps that it takes on CUDA, where the host does not wait.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, reduce: Kernel) -> Tensor:
        result: Tensor = reduce(values)
        ctx.save_for_backward(values, result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        values, result = ctx.saved_tensors
        ties = (values == result).logical_or_(values.isnan().logical_and_(result.isnan()))
        return ties * (gradient / ties.sum()), None


def _as_on_cuda(function: Any, builtin: Kernel, values: Tensor) -> Any:
    is_recorded = values.requires_grad and torch.is_grad_enabled()
    if is_recorded and current_runtime().profile.platform == "cuda" and private.is_plain_autograd(values):
        return function.apply(values, builtin)
    return builtin(values)


for name, node in (
    ("max", "MaxBackward1"),
    ("min", "MinBackward1"),
    ("median", "MedianBackward0"),
    ("nanmedian", "NanmedianBackward0"),
):
    function = type(name, (_SharedAmongTies,), {})
    private.name_node(function, node)
    define(f"{name}.default", above_autograd=partial(_as_on_cuda, function))
