"""Running code as soon as a Python frame has finished its current instruction.

A signal's handler cannot raise into the compiled code that it interrupts, nor tell when that code has ended.
A trace function on the calling frame can do both. It is set for this one event, and only on the own thread.
"""

from __future__ import annotations

import dis
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any


class _Waiting:
    """What is to happen in one frame."""

    def __init__(self, frame: FrameType) -> None:
        self.actions: list[Callable[[], None]] = []
        self.error: BaseException | None = None
        self.instead_of_raising: Callable[[], None] | None = None
        self._offset = frame.f_lasti
        self._line = frame.f_lineno
        self._jump_target: int | None = None
        self._older = frame.f_trace, frame.f_trace_opcodes
        frame.f_trace = self._resume
        frame.f_trace_opcodes = True

    def _resume(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.error is not None and event == "line" and self._jump_target is None:
            self._jump_back_into_block(frame)
        # Python still sends the events of the place that it has jumped from.
        if self._jump_target is not None and not self._jump_target < frame.f_lasti <= self._offset:
            return
        frame.f_trace, frame.f_trace_opcodes = self._older
        del _thread.frames[frame]
        for action in self.actions:
            action()
        if not _thread.frames:
            sys.settrace(_thread.older_tracer)
        if self.error is None:
            return
        if self.instead_of_raising is not None and not self._can_raise(frame):
            self.instead_of_raising()
            return
        # Python removes a trace function that raises, so no other frame would be resumed.
        for other in list(_thread.frames):
            _thread.frames[other]._resume(other, event, argument)
        raise self.error

    def _can_raise(self, frame: FrameType) -> bool:
        if _thread.older_tracer is not None:
            return False  # It would end a debugger's or a coverage tool's tracing.
        return not self._has_left_block(frame)

    def _has_left_block(self, frame: FrameType) -> bool:
        """After the last instruction of a `with` or `try` block, an error would pass over its handlers."""
        return _handler_at(frame.f_code, self._offset) != _handler_at(frame.f_code, frame.f_lasti)

    def _jump_back_into_block(self, frame: FrameType) -> None:
        """Go to the start of the interrupted line, as a debugger can. Only its first load is run again."""
        code = frame.f_code
        if _thread.older_tracer is not None or not self._has_left_block(frame):
            return
        starts = [offset for offset, line in dis.findlinestarts(code) if line == self._line]
        if len(starts) != 1 or _handler_at(code, starts[0]) != _handler_at(code, self._offset):
            return
        # Python refuses a jump into an expression, and from 3.12 on it warns of variables that are not set.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            frame.f_lineno = self._line  # type: ignore[misc]
            self._jump_target = starts[0]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: dict[FrameType, _Waiting] = {}
        self.older_tracer: Any = None


_thread = _Thread()


def call_after_instruction(frame: FrameType, action: Callable[[], None]) -> None:
    _waiting_in(frame).actions.append(action)


def raise_after_instruction(
    frame: FrameType, error: BaseException, instead: Callable[[], None] | None = None
) -> None:
    """If raising there would do harm, `instead` is called, where it is given."""
    waiting = _waiting_in(frame)
    if waiting.error is None:
        waiting.error = error
        waiting.instead_of_raising = instead


def _handler_at(code: CodeType, offset: int) -> int | None:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)


def _waiting_in(frame: FrameType) -> _Waiting:
    if not _thread.frames:
        _thread.older_tracer = sys.gettrace()
    if frame not in _thread.frames:
        _thread.frames[frame] = _Waiting(frame)
    sys.settrace(_trace_no_new_frame)
    return _thread.frames[frame]


def _trace_no_new_frame(frame: FrameType, event: str, argument: Any) -> None:
    return None
