"""Operators in which each element of the result depends on the same element of the operands alone."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from npusim._tensors.launching import Use
from npusim.torch._compat import private
from npusim.torch._ops.aten.shared import using
from npusim.torch._ops.spec import Kernel, Overlap, define, everywhere


def _fill_with_tensor(kernel: Kernel, tensor: Tensor, value: Tensor) -> Any:
    """PyTorch copies a value that lies in the tensor which it fills."""
    is_alias = value.untyped_storage() is tensor.untyped_storage()
    return kernel(tensor, value.clone() if is_alias else value)


# Every element gets the same value, so the elements may share memory.
define("fill_ zero_", is_elementwise=True, overlap=Overlap.UNCHECKED, uses=using(Use.WRITE, "self"))
define("fill_.Tensor", prepare=everywhere(_fill_with_tensor))
define("floor_divide_", is_elementwise=True)
define("masked_fill_", is_elementwise=True)
define("masked_fill", shaped_by_tensors=True)

# Python's bindings of these take their arguments just as the schemas do, and parse them faster than the
# dispatcher's entry.
for name in ("add", "sub", "mul", "div", "neg", "tanh", "sigmoid", "sqrt", "exp"):
    define(f"{name}.out", cpu_kernel=getattr(private.bindings, name))
