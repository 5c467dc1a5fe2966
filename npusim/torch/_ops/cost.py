"""How long a kernel takes: the profile turns the bytes that it moves and its arithmetic into time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from npurt import COMPUTE, Op
from npusim._layout import Layout
from npusim.torch._ops import indexing
from npusim.torch._ops.call import Call
from npusim.torch._ops.operator import Operator, Options


def _product(left: str, right: str) -> Callable[[Options, Sequence[Layout]], int]:
    def flops(named: Options, outputs: Sequence[Layout]) -> int:
        columns = named[right].shape[-1] if named[right].dim() > 1 else 1
        return int(2 * named[left].numel() * columns)

    return flops


def _convolution(named: Options, outputs: Sequence[Layout]) -> int:
    # Each element on the side that is not spread out meets one filter.
    if named["transposed"]:
        elements = named["input"].numel()
    else:
        elements = named["grad_output"].numel() if "grad_output" in named else outputs[0].numel
    passes = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return int(2 * passes * elements * math.prod(named["weight"].shape[1:]))


def _attention(named: Options, outputs: Sequence[Layout]) -> int:
    # Two products forwards; backwards, the scores again and four more.
    products = 5 if "out" in named else 2
    flops = 2 * products * named["query"].numel() * named["key"].shape[-2]
    return int(flops // 2 if named.get("is_causal") else flops)


_FLASH, _EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"
#: The names of the two factors of each product of matrices.
MATRIX_FACTORS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_", "addbmm", "addbmm_"), ("batch1", "batch2")),
}
_PRODUCTS = {
    **{name: _product(*factors) for name, factors in MATRIX_FACTORS.items()},
    **dict.fromkeys(("_grouped_mm", "_int_mm", "_scaled_mm"), _product("self", "mat2")),
    **dict.fromkeys(("addmv", "addmv_"), _product("mat", "vec")),
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
}
_FLOPS = _PRODUCTS | dict.fromkeys(
    (f"{_FLASH}_for_cpu", f"{_FLASH}_for_cpu_backward", _EFFICIENT, f"{_EFFICIENT}_backward"), _attention
)
# The trace names these as hardware does.
_NAMES = {
    f"aten::{_FLASH}_for_cpu": f"aten::{_FLASH}",
    f"aten::{_FLASH}_for_cpu_backward": f"aten::{_FLASH}_backward",
    "aten::_index_put_impl_": "aten::index_put_",
}


def is_product(operator: Operator) -> bool:
    """Whether it is a matrix product or a convolution."""
    return operator.base.removeprefix("aten::") in _PRODUCTS


def op_for(call: Call, outputs: Sequence[Layout]) -> Op:
    """The task for a call that makes new tensors with the layouts `outputs`."""
    operator = call.operator
    target = indexing.target_of(call)
    nbytes = sum(layout.nbytes for layout in outputs)
    elements = max((layout.numel for layout in outputs), default=0)
    for argument in call.arguments:
        if argument is not target:
            layout = argument.view.layout
            updated = argument.written and argument.name not in operator.outs
            nbytes += min(layout.nbytes, layout.extent) * (2 if updated and not _only_fills(call) else 1)
            elements = max(elements, layout.numel)
    if target is not None:
        nbytes += elements * target.view.layout.itemsize
    formula = _FLOPS.get(operator.base.removeprefix("aten::"))
    flops = formula(call.named, outputs) if formula else elements
    duration = call.runtime.profile.timing.kernel_ns(nbytes, flops)
    return Op(_NAMES.get(operator.base, operator.base), COMPUTE, duration, nbytes)


def _only_fills(call: Call) -> bool:
    operator = call.operator
    return (operator.random and operator.is_aten) or operator.base in (
        "aten::fill_",
        "aten::zero_",
        "aten::_foreach_zero_",
    )
