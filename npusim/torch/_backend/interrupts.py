"""Ctrl-C and time-outs, kept away from the places where an exception would do harm.

Python runs a signal's handler between any two bytecodes, and inside some C functions. Raised in the
simulator, its exception could leave a task half issued. Raised in a finaliser it is lost, and raised under a
C++ function that may not throw, it aborts the process. So every handler is wrapped. If a signal arrives in
such a place, the wrapper puts it off until the next kernel is launched, or for `PATIENCE_SECONDS` if none is.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any, TypeVar

from npusim import _patches

Handler = Callable[[int, FrameType | None], Any]
F = TypeVar("F", bound=Callable[..., Any])

PATIENCE_SECONDS = 0.1

#: Called before each launch, with the operator's name and arguments. Nearly always empty.
before_launch: list[Callable[[str, Sequence[Any]], None]] = []
#: While this holds anything, C++ code that may not throw is running, whatever Python's frames say.
under_noexcept: list[Any] = []

_postponed: dict[int, Callable[[FrameType], Any]] = {}
_must_not_raise: set[CodeType] = set()


def must_not_raise(function: F) -> F:
    """Mark a function whose C++ caller may not throw."""
    _must_not_raise.add(function.__code__)
    return function


def defer_handlers() -> None:
    """Wrap every handler written in Python, now and later. Programs go on seeing the handlers that they set."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def set_wrapped(number: int, handler: Any) -> Any:
        if callable(handler):
            handler = _DeferredHandler(handler)
        return _unwrapped(set_handler(number, handler))

    # The `signal` module looks these up at each call, so this also reaches names imported from it earlier.
    _patches.replace("_signal.signal", set_wrapped)
    _patches.replace("_signal.getsignal", lambda number: _unwrapped(get_handler(number)))
    os.register_at_fork(after_in_child=_forget)
    if _on_main_thread():
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_wrapped(number, handler)


def deliver(*launch: object) -> None:
    """Run the handlers of the signals that were put off."""
    if _on_main_thread():
        if deliver in before_launch:
            before_launch.remove(deliver)
        while _postponed:
            _, run_handler = _postponed.popitem()
            run_handler(sys._getframe(1))


class _DeferredHandler:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if frame is not None and _must_wait(frame, overdue=number in _postponed):
            delivery = _postponed[number] = partial(self.handler, number)
            if deliver not in before_launch:
                before_launch.append(deliver)
            # A bare thread: starting a `threading.Timer` takes locks, which a signal handler must not.
            _thread.start_new_thread(_send_again, (number, delivery))
        else:
            _postponed.pop(number, None)
            self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _DeferredHandler) else handler


def _must_wait(frame: FrameType, overdue: bool) -> bool:
    """Whether a handler must not run in this frame. `overdue` means that the signal was put off before."""
    # Search the whole stack, since this may be a second signal, inside the handler of the first.
    caller: FrameType | None = frame
    while caller is not None and caller.f_code not in _must_not_raise:
        caller = caller.f_back
    if caller is not None or under_noexcept:
        return True
    package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
    if package not in ("npusim", "npurt"):
        return False
    if frame.f_code.co_name == "__del__":
        return True
    # A signal is put off only once in the rest of the simulator, so that Ctrl-C ends even a long call.
    return not overdue


def _send_again(number: int, delivery: object) -> None:
    time.sleep(PATIENCE_SECONDS)
    if _postponed.get(number) is delivery:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _forget() -> None:
    _postponed.clear()
    under_noexcept.clear()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
