"""Keeps the watch on pinned tensors out of what `torch.jit.trace` records.

The tracer checks its graph against a second one, made from copies of the inputs that are not pinned. The two must
agree down to each node's source line.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from npusim.torch._compat import kernels, private

# The modules whose frames lie between the program's call and its operator.
_WATCHERS = (f"{__package__}.host_operators", kernels.__name__)
_ONE_LINE_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def untraced(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a function whose questions to tensors the tracer must not record."""

    @functools.wraps(function)
    def call(*args: Any) -> None:
        if (state := private.tracing_state()) is None:
            return function(*args)
        private.set_tracing_state(None)
        try:
            return function(*args)
        finally:
            private.set_tracing_state(state)

    return call


def call_for_program(builtin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator so that the tracer records the program's line for it, and not one of ours.

    The tracer takes the line from the innermost Python frame. So the call is made from a function whose code
    claims the file and line of the program's frame.
    """
    if private.tracing_state() is None:
        return builtin(*args, **kwargs)
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _WATCHERS:
        frame = frame.f_back
    code = _ONE_LINE_CALL.replace(
        co_filename=frame.f_code.co_filename, co_name=frame.f_code.co_name, co_firstlineno=frame.f_lineno
    )
    return FunctionType(code, frame.f_globals)(builtin, args, kwargs)
