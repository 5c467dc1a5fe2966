"""Checks on the kinds of argument that many functions take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

import numpy as np

from npusim._layout import Shape, dtypes
from npusim._tensors.storage import View

if TYPE_CHECKING:
    from npusim._native.tensor import Tensor

Number = bool | int | float | complex
Function = TypeVar("Function", bound=Callable[..., Any])
Sizes = int | Sequence[int]

NUMBER_TYPES = (int, float, complex, np.number, np.bool_)
NUMBER_DTYPES: dict[type, dtypes.dtype] = {
    bool: dtypes.bool,
    int: dtypes.int64,
    float: dtypes.float32,
    complex: dtypes.complex64,
}


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    return isinstance(obj, View)


def check_tensor(value: object, function: str) -> None:
    if not isinstance(value, View):
        raise TypeError(f"{function}() expected an npusim.Tensor, not {type(value).__name__}")


def takes_tensor(method: Function) -> Function:
    """A method as a free function, whose first argument must be checked."""

    @functools.wraps(method)
    def function(input: object, *args: Any, **kwargs: Any) -> Any:
        check_tensor(input, method.__name__)
        return method(input, *args, **kwargs)

    return cast(Function, function)


def numpy_keywords(function: Function) -> Function:
    """Let a reduction take `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch's do."""

    @functools.wraps(function)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")) if kwargs else ():
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return cast(Function, renaming)


def number(value: Any, function: str) -> Number:
    """A Python or numpy number as a plain Python one."""
    if not isinstance(value, NUMBER_TYPES):
        raise TypeError(f"{function}() expected a number, not {type(value).__name__}")
    plain: Number = value.item() if isinstance(value, np.generic) else value
    if type(plain) in NUMBER_DTYPES:
        return plain
    if isinstance(plain, int):
        return int(plain)
    return float(plain) if isinstance(plain, float) else complex(plain)


def spread(values: tuple[Any, ...]) -> Sequence[Any]:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], (tuple, list)) else values


def integers(*values: Any) -> Shape:
    """Sizes or strides, given one by one or as one sequence."""
    try:
        return tuple(map(operator.index, spread(values)))
    except TypeError:
        raise TypeError(f"expected a tuple of ints, but got {spread(values)!r}") from None


def dtype_or(dtype: dtypes.dtype | type | None, default: dtypes.dtype) -> dtypes.dtype:
    if dtype is None:
        return default
    if type(dtype) is dtypes.dtype:
        return dtype
    if isinstance(dtype, type) and dtype in NUMBER_DTYPES:
        return dtypes.from_numpy(np.dtype(dtype))
    raise TypeError(f"dtype must be an npusim dtype such as npusim.float32, not {dtype!r}")
