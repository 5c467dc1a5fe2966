"""Running code as soon as a Python frame has finished its current instruction.

A signal's handler cannot raise into the compiled code that it interrupts, nor tell when that code has ended.
A trace function on the calling frame can do both. It is set for this one event, and only on the own thread.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class _Waiting:
    """What is to happen in one frame."""

    def __init__(self, frame: FrameType) -> None:
        self.actions: list[Callable[[], None]] = []
        self.error: BaseException | None = None
        self._older = frame.f_trace, frame.f_trace_opcodes
        frame.f_trace = self._resume
        frame.f_trace_opcodes = True

    def _resume(self, frame: FrameType, event: str, argument: Any) -> None:
        frame.f_trace, frame.f_trace_opcodes = self._older
        del _thread.frames[frame]
        for action in self.actions:
            action()
        if not _thread.frames:
            sys.settrace(_thread.older_tracer)
        if self.error is not None:
            # Python removes a trace function that raises, so no other frame would be resumed.
            for other in list(_thread.frames):
                _thread.frames[other]._resume(other, event, argument)
            raise self.error


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: dict[FrameType, _Waiting] = {}
        self.older_tracer: Any = None


_thread = _Thread()


def call_after_instruction(frame: FrameType, action: Callable[[], None]) -> None:
    _waiting_in(frame).actions.append(action)


def raise_after_instruction(frame: FrameType, error: BaseException) -> None:
    waiting = _waiting_in(frame)
    waiting.error = waiting.error or error


def has_other_tracer() -> bool:
    """Whether a debugger or a coverage tool traces this thread. `raise_after_instruction` would end that."""
    tracer = _thread.older_tracer if _thread.frames else sys.gettrace()
    return tracer is not None


def _waiting_in(frame: FrameType) -> _Waiting:
    if not _thread.frames:
        _thread.older_tracer = sys.gettrace()
    if frame not in _thread.frames:
        _thread.frames[frame] = _Waiting(frame)
    sys.settrace(_trace_no_new_frame)
    return _thread.frames[frame]


def _trace_no_new_frame(frame: FrameType, event: str, argument: Any) -> None:
    return None
