"""Ctrl-C and time-outs, kept away from the places where an exception would do harm.

Python runs a signal's handler between any two bytecodes, and inside some C functions. Raised in the
simulator, its exception could leave a task half issued. Raised in a finaliser it is lost, and raised under a
C++ function that may not throw, it aborts the process. So every handler is wrapped in a shield, which puts off
a signal that lands in such a place until the next kernel is launched or, if none is, for a moment.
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


def shield_handlers() -> None:
    """Shield every handler written in Python, now and later. Programs go on seeing the handlers that they set."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def set_shielded(number: int, handler: Any) -> Any:
        return _unshielded(set_handler(number, _Shield(handler) if callable(handler) else handler))

    # The `signal` module looks these up at each call, so this also reaches names imported from it earlier.
    _signal.signal, _signal.getsignal = set_shielded, lambda number: _unshielded(get_handler(number))
    os.register_at_fork(after_in_child=_forget)
    if _on_main_thread():
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_shielded(number, handler)


def deliver(*launch: object) -> None:
    """Run the handlers of the signals that were put off."""
    if _on_main_thread():
        if deliver in before_launch:
            before_launch.remove(deliver)
        while _postponed:
            _postponed.popitem()[1](sys._getframe(1))


class _Shield:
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


def _unshielded(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Shield) else handler


def _must_wait(frame: FrameType, overdue: bool) -> bool:
    # The whole stack, since this may be a second signal, inside the handler of the first.
    caller: FrameType | None = frame
    while caller is not None and caller.f_code not in _must_not_raise:
        caller = caller.f_back
    if caller is not None or under_noexcept:
        return True
    ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ("npusim", "npurt")
    return ours and (not overdue or frame.f_code.co_name == "__del__")


def _send_again(number: int, delivery: object) -> None:
    time.sleep(PATIENCE_SECONDS)
    if _postponed.get(number) is delivery:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _forget() -> None:
    _postponed.clear()
    under_noexcept.clear()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
