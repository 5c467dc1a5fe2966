"""Operators in which each element of the result depends on the same element of the operands alone."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._compat import private
from npusim.torch._ops.aten.shared import using
from npusim.torch._ops.spec import define

define("fill_ zero_", is_elementwise=True, uses=using(Use.WRITE, "self"))
define("floor_divide_", is_elementwise=True)
define("masked_fill_", is_elementwise=True)
define("masked_fill", shaped_by_tensors=True)

# Python's bindings of these take their arguments just as the schemas do, and parse them faster than the
# dispatcher's entry.
for name in ("add", "sub", "mul", "div", "neg", "tanh", "sigmoid", "sqrt", "exp"):
    define(f"{name}.out", cpu_kernel=getattr(private.bindings, name))
