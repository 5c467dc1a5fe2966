"""Trying a call on stand-ins, to learn the shapes of its results and whether it is refused.

The CPU's kernel on constant data is the first choice. Meta kernels are missing for some operators, disagree
with the CPU on others, let more mistakes through, and take over a second to load.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from npusim._layout import Layout, contiguous, like
from npusim.torch._backend import storage
from npusim.torch._compat import private
from npusim.torch._ops import cost, cpu_kernels, execution
from npusim.torch._ops.call import Argument, Call

# Without data, this much scratch may be spent on an operator that has no meta kernel.
SCRATCH_WITHOUT_DATA = 256 << 20

_SHORT_SUM = 32
_NO_NARROW_KERNEL = re.compile(
    r"(not implemented for|nsupported dtype|support tensors? of type:?) '?(Half|BFloat16|ComplexHalf)"
)
_empty_strided = torch.empty_strided


class Outcome:
    """What a rehearsal returned, and the stand-in for each of the call's `arguments` as it left them."""

    def __init__(self, result: Any, stand_ins: list[torch.Tensor]) -> None:
        self.result = result
        self.stand_ins = stand_ins
        #: Which of the arguments each stand-in is for, by its id.
        self.positions = {id(stand_in): position for position, stand_in in enumerate(stand_ins)}
        #: The tensors that the call made, with their places in the flattened result.
        self.fresh = [
            (position, value)
            for position, value in enumerate(execution.flattened(result))
            if isinstance(value, torch.Tensor) and id(value) not in self.positions
        ]


def predict(call: Call) -> Outcome:
    """Rehearse an aten operator whose results' shapes do not depend on values."""
    if not call.runtime.data:
        try:
            return on_meta(call)
        except NotImplementedError:
            if sum(argument.view.layout.extent for argument in call.arguments) > SCRATCH_WITHOUT_DATA:
                raise call.runtime.refuse(f"{call.operator.name} without data") from None
    if cpu_kernels.is_slow_when_narrow(call):
        call.widened = torch.float16
    # Zeros are valid indices and cost no memory. Ones suit most of the rest, such as integer divisors.
    for fill in (0, 1):
        try:
            return _on_constants(call, fill)
        except (RuntimeError, IndexError, ValueError):
            if fill and not call.runtime.data:
                raise
    # Either the call is wrong or it needs special values, such as a positive definite matrix.
    call.runtime.waits.run_ahead(call.runtime.host.current_stream(call.device))
    return on_values(call)


def _on_constants(call: Call, fill: int) -> Outcome:
    try:
        return _rehearse(call, partial(_constant, fill, _inner_dimensions(call)), "cpu")
    except RuntimeError as error:
        # Accelerators have 16-bit kernels for many operators that the CPU does not.
        if call.widened or not _NO_NARROW_KERNEL.search(str(error)) or not cpu_kernels.narrow_dtype(call):
            raise
    call.widened = cpu_kernels.narrow_dtype(call)
    return _on_constants(call, fill)


def on_meta(call: Call) -> Outcome:
    modules = len(sys.modules)
    try:
        return _rehearse(call, lambda argument: _blank(argument.view.layout, "meta"), "meta")
    finally:
        # The first meta kernel imports dynamo. That leaves cycles of frames, which lead back to the program's
        # frames and would keep their tensors' blocks allocated.
        if len(sys.modules) != modules:
            gc.collect()


def on_values(call: Call, seed: int = 0) -> Outcome:
    """Run on the bytes as they are now. What the call writes goes to copies."""

    def stand_in(argument: Argument) -> torch.Tensor:
        alias = storage.alias_of(argument.view)
        return _blank(argument.view.layout, "cpu").copy_(alias) if argument.written else alias

    return _rehearse(call, stand_in, "cpu", seed)


def _rehearse(call: Call, make: Callable[[Argument], torch.Tensor], device: str, seed: int = 0) -> Outcome:
    operator = call.operator
    if device == "meta":
        run = cpu_kernels.with_numbers_wrapped(call, operator.call)
        if operator.base == "aten::_grouped_mm":
            run = partial(_in_bfloat16, run)
    else:
        run = cpu_kernels.kernel_for(call, operator)
        if operator.random:
            run = partial(execution.seeded, operator, run, seed)
    with private.plain_dispatch(), private.no_torch_function():
        stand_ins = [make(argument) for argument in call.arguments]
        remaining = iter(stand_ins)
        args, options = operator.replace_tensors(
            call.args, call.options, lambda _, tensor: tensor if tensor.is_cpu else next(remaining)
        )
        if "device" in options:
            options["device"] = torch.device(device)
        if options.get("generator") is not None:
            options["generator"] = None
        result = run(*args, **options)
    outcome = Outcome(result, stand_ins)
    for _, tensor in outcome.fresh:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise call.runtime.refuse(f"{operator.base} (sparse, nested and quantized tensors on the device)")
    return outcome


def _in_bfloat16(run: Callable[..., Any], left: Any, right: Any, *args: Any, **options: Any) -> Any:
    """For a product whose meta kernel takes only bfloat16, while the device's takes any float."""
    if left.dtype != right.dtype or left.dtype not in (torch.float16, torch.float32):
        return run(left, right, *args, **options)
    return run(left.bfloat16(), right.bfloat16(), *args, **options).to(left.dtype)


def _blank(layout: Layout, device: str) -> torch.Tensor:
    dtype = storage.torch_dtype(layout.dtype)
    return storage.with_bits(_empty_strided(layout.shape, layout.strides, dtype=dtype, device=device), layout)


def _inner_dimensions(call: Call) -> dict[str, int]:
    """For a matrix product, the dimension that each factor sums over. One term tells as much as all of them."""
    left, right = cost.MATRIX_FACTORS.get(call.operator.base.removeprefix("aten::"), ("", ""))
    shapes = {argument.name: argument.view.layout.shape for argument in call.arguments}
    if (
        len(shapes.get(left, ())) < 2
        or len(shapes.get(right, ())) < 2
        or shapes[left][-1] != shapes[right][-2]
    ):
        return {}
    return {left: -1, right: -2} if shapes[left][-1] > _SHORT_SUM else {}


def _constant(fill: int, shortened: dict[str, int], argument: Argument) -> torch.Tensor:
    layout = argument.view.layout
    if argument.name in shortened:
        shape = list(layout.shape)
        shape[shortened[argument.name]] = 1
        layout = contiguous(tuple(shape), layout.dtype)
    if argument.name == "pivots":
        fill = 1  # LAPACK counts from one, and does not check.
    if fill or argument.written or not layout.numel:
        tensor = _blank(layout, "cpu")
        flat = tensor.as_strided((layout.reach,), (1,))
        flat.fill_(1) if fill else flat.zero_()
        return tensor
    pages = np.zeros(layout.extent, np.uint8)
    return storage.alias_over(pages, layout)


def layout_for(tensor: torch.Tensor) -> Layout:
    """The layout in which the device holds a result: the same, but with no gaps and no lazy bits."""
    layout = storage.layout_of(tensor)
    return like(layout, layout.dtype)
