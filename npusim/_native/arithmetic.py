"""The elementwise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim._layout import dtypes
from npusim._native import interop, promotion
from npusim._native.arguments import NUMBER_TYPES, Number, is_tensor, number
from npusim._native.elementwise import Elementwise, apply
from npusim._tensors.storage import Array

if TYPE_CHECKING:
    from npusim._native.tensor import Tensor

INTEGERS = ("signed", "unsigned")
REALS = (*INTEGERS, "float")
NUMBERS = (*REALS, "complex")
ANY = ("bool", *NUMBERS)


def _true_or_false(common: dtypes.dtype) -> dtypes.dtype:
    return dtypes.bool


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # numpy refuses negative powers of integers, which truncate to 0 unless the base is 1 or -1.
    return np.power(base, np.where(exponent < 0, exponent & 1, exponent)) * (
        (exponent >= 0) | (abs(base) == 1)
    )


def _truncated(a: Array, b: Array) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


ADD = Elementwise("add", np.add, ANY)
SUB = Elementwise("sub", np.subtract, NUMBERS)
MUL = Elementwise("mul", np.multiply, ANY, exact_scalar=True)
DIV = Elementwise("div", np.true_divide, ANY, fractional=True, exact_scalar=True)
TRUNC_DIVIDE = Elementwise("div", _truncated, REALS, exact_scalar=True)
FLOOR_DIVIDE = Elementwise("floor_divide", np.floor_divide, REALS, exact_scalar=True)
REMAINDER = Elementwise("remainder", np.remainder, REALS)
POW = Elementwise("pow", _power, NUMBERS)
MAXIMUM = Elementwise("maximum", np.maximum, ("bool", *REALS))
MINIMUM = Elementwise("minimum", np.minimum, ("bool", *REALS))
AND = Elementwise("bitwise_and", np.bitwise_and, ("bool", *INTEGERS))
OR = Elementwise("bitwise_or", np.bitwise_or, ("bool", *INTEGERS))
XOR = Elementwise("bitwise_xor", np.bitwise_xor, ("bool", *INTEGERS))
EQ = Elementwise("eq", np.equal, ANY, result=_true_or_false, takes_float8=True)
NE = Elementwise("ne", np.not_equal, ANY, result=_true_or_false, takes_float8=True)
LT = Elementwise("lt", np.less, ("bool", *REALS), _true_or_false)
LE = Elementwise("le", np.less_equal, ("bool", *REALS), _true_or_false)
GT = Elementwise("gt", np.greater, ("bool", *REALS), _true_or_false)
GE = Elementwise("ge", np.greater_equal, ("bool", *REALS), _true_or_false)
NEG = Elementwise("neg", np.negative, NUMBERS)
ABS = Elementwise("abs", np.absolute, NUMBERS, dtypes.dtype.to_real)
NOT = Elementwise("bitwise_not", np.invert, ("bool", *INTEGERS))
SQRT = Elementwise("sqrt", np.sqrt, ANY, fractional=True)
EXP = Elementwise("exp", np.exp, ANY, fractional=True)
RELU = Elementwise("relu", lambda values: np.maximum(values, 0), REALS)

_ROUNDINGS = {None: DIV, "trunc": TRUNC_DIVIDE, "floor": FLOOR_DIVIDE}


def add(input: Any, other: Any, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    return apply(ADD, input, other, alpha=alpha, out=out)


def sub(input: Any, other: Any, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    return apply(SUB, input, other, alpha=alpha, out=out)


def div(input: Any, other: Any, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Tensor:
    if rounding_mode not in _ROUNDINGS:
        raise RuntimeError(
            f"div expected rounding_mode to be None, 'trunc' or 'floor', not {rounding_mode!r}"
        )
    return apply(_ROUNDINGS[rounding_mode], input, other, out=out)


def pow(input: Any, exponent: Any, *, out: Tensor | None = None) -> Tensor:
    return apply(POW, input, exponent, out=out)


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return function


def _binary(op: Elementwise) -> Callable[..., Tensor]:
    return _named(lambda input, other, *, out=None: apply(op, input, other, out=out), op.name)


def _unary(op: Elementwise) -> Callable[..., Tensor]:
    return _named(lambda input, *, out=None: apply(op, input, out=out), op.name)


mul, floor_divide, remainder, maximum, minimum = map(
    _binary, (MUL, FLOOR_DIVIDE, REMAINDER, MAXIMUM, MINIMUM)
)
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (AND, OR, XOR))
eq, ne, lt, le, gt, ge = map(_binary, (EQ, NE, LT, LE, GT, GE))
neg, absolute, bitwise_not, sqrt, exp, relu = map(_unary, (NEG, ABS, NOT, SQRT, EXP, RELU))


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The method that stores a function's result in its first argument."""
    return _named(
        lambda self, *args, **kwargs: function(self, *args, **kwargs, out=self), f"{function.__name__}_"
    )


def infix(function: Callable[..., Tensor], reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """The method behind an operator sign. Unlike the function, it takes a numpy array as a host tensor."""

    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            other = interop.foreign(type(self), other)
        elif not is_tensor(other) and not isinstance(other, NUMBER_TYPES):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def result_type(tensor1: Any, tensor2: Any) -> dtypes.dtype:
    operands = [x.layout if is_tensor(x) else type(number(x, "result_type")) for x in (tensor1, tensor2)]
    return promotion.common_dtype(operands)
