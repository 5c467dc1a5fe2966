"""Finding the function that does a call's work on the CPU: nearly always the operator itself."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from npusim.torch._compat import private
from npusim.torch._ops import attention, cost, dropout
from npusim.torch._ops.call import Call
from npusim.torch._ops.execution import Kernel
from npusim.torch._ops.operator import Operator


def _histogram(values: torch.Tensor, *args: Any) -> torch.Tensor:
    """CUDA's `histc` also counts integers, which mixtures of experts rely on."""
    return (
        values.histc(*args) if values.is_floating_point() else values.double().histc(*args).to(values.dtype)
    )


SUBSTITUTES: dict[str, Kernel] = {
    "aten::histc": _histogram,
    "aten::native_dropout": dropout.dropout,
    "aten::_scaled_dot_product_efficient_attention": attention.efficient_forward,
    "aten::_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
    # These take their arguments just as their schemas do, and parse them faster than the dispatcher's entry.
    **{
        f"aten::{name}.out": getattr(private.bindings, name)
        for name in (
            "add",
            "sub",
            "mul",
            "div",
            "mm",
            "bmm",
            "addmm",
            "neg",
            "tanh",
            "sigmoid",
            "sqrt",
            "exp",
        )
    },
}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def exists(operator: Operator) -> bool:
    return operator.name in SUBSTITUTES or private.resolves_kernel(operator.name, "CPU")


def kernel_for(call: Call, operator: Operator) -> Kernel:
    """The kernel for calls with this one's signature. `operator` is the call's own, or its `out=` variant."""
    kernel = with_numbers_wrapped(call, SUBSTITUTES.get(operator.name, operator.call))
    if call.widened is not None:
        kernel = partial(_in_single_precision, kernel, operator, call.widened, call.writes)
    if "max_pool" in operator.base and "backward" in operator.base:
        kernel = partial(_checking_pool_indices, kernel, operator)
    if "device" in call.options:
        kernel = partial(_on_cpu, kernel)
    return kernel


def narrow_dtype(call: Call) -> torch.dtype | None:
    """The 16-bit floating-point type that all of a call's inexact tensors have, if there is one."""
    tensors = (argument.tensor for argument in call.arguments)
    found = {
        tensor.dtype.to_real() for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()
    }
    return found.pop() if len(found) == 1 and found <= _WIDER.keys() else None


def is_slow_when_narrow(call: Call) -> bool:
    """Most CPUs multiply float16 matrices ten to forty times more slowly than float32 ones."""
    return cost.is_product(call.operator) and narrow_dtype(call) is torch.float16


def with_numbers_wrapped(call: Call, kernel: Kernel) -> Kernel:
    """PyTorch wraps some numbers in tensors. They reach Python unwrapped, and few operators wrap them again."""
    operator = call.operator
    if private.takes_numbers_as_tensors(operator.base.removeprefix("aten::")):
        return kernel
    dtypes = {
        position: torch.result_type(call.arguments[0].tensor, value)
        for position, (value, declared) in enumerate(zip(call.args, operator.schema.arguments, strict=False))
        if type(value) in _NUMBER_TYPES and str(declared.type) in ("Tensor", "Optional[Tensor]")
    }
    return partial(_wrapping, kernel, dtypes) if dtypes else kernel


def _wrapping(kernel: Kernel, dtypes: dict[int, torch.dtype], /, *values: Any, **options: Any) -> Any:
    wrapped = list(values)
    for position, dtype in dtypes.items():
        # By way of the widest type, since a wrapped number is converted with no check for overflow.
        number = values[position]
        widest = private.bindings.scalar_tensor(number, dtype=_NUMBER_TYPES[type(number)])
        wrapped[position] = widest.to(dtype)
    return kernel(*wrapped, **options)


def _in_single_precision(
    kernel: Kernel,
    operator: Operator,
    narrow: torch.dtype,
    writes: frozenset[str],
    /,
    *values: Any,
    **options: Any,
) -> Any:
    """Compute a 16-bit call in float32 and round its results, as hardware does inside its kernels."""
    written: dict[torch.Tensor, torch.Tensor] = {}

    def widen(name: str, tensor: torch.Tensor) -> torch.Tensor:
        wide = tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))
        if name in writes:
            written[wide] = tensor
        return wide

    def back(result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or result in written:
            return written.get(result, result)
        if result.dtype is torch.complex64 and narrow is torch.float16:
            return result.to(torch.complex32)
        return result.to(narrow) if result.dtype is torch.float32 else result

    wide_values, wide_options = operator.replace_tensors(values, options, widen)
    result = kernel(*wide_values, **wide_options)
    for wide, tensor in written.items():
        (tensor if tensor.shape == wide.shape else tensor.resize_(wide.shape)).copy_(wide)
    return type(result)(map(back, result)) if isinstance(result, (tuple, list)) else back(result)


def _checking_pool_indices(kernel: Kernel, operator: Operator, /, *values: Any, **options: Any) -> Any:
    """The CPU's kernel trusts its indices, so those that a race has spoilt would crash the process."""
    named = operator.named(values, options)
    plane = named["self"].shape[-3 if "3d" in operator.base else -2 :].numel()
    if named["indices"].numel():
        lowest, highest = named["indices"].aminmax()
        if lowest < -1 or highest >= plane:
            raise IndexError(f"a pooling index is out of range for a plane of {plane} elements")
    return kernel(*values, **options)


def _on_cpu(kernel: Kernel, /, *values: Any, **options: Any) -> Any:
    return kernel(*values, **{**options, "device": "cpu"})
