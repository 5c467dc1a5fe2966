"""Holding one thread inside a call while the others run, so that a race between threads shows for certain.

Note [Unseen hand-overs]
npusim sees order pass through queues, locks and the like. It cannot see a polled flag, a pipe or a sleep. So
once a thread has returned from a wait, it may have told any other thread that the work is complete, and an
access which nothing visible orders after that work is only advice. The same holds once a thread has returned
from its own access to pinned memory.

Before the call returns, nobody can have been told, and such an access is an error. So the call does not return
until every other thread has run as far as it can: until it has ended, or blocks, or sleeps. Hardware could
delay the call by just as long. A thread that stays busy is waited for with less patience each time.
"""

from __future__ import annotations

import _thread
import enum
import os
import sys
import threading
import time
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npurt.reporting.sites import Place, here, place

PATIENCE_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 0.002
_PAUSE_SECONDS = 0.0002


class Priority(enum.IntEnum):
    """Of two threads that are held, the one with the lower priority goes on. If those are equal, the later."""

    WAIT = 0
    ACCESS = 1
    #: A wait for work that was in flight at a hand-over, and so may be known to the thread that received it.
    WAIT_AFTER_HAND_OVER = 2


class _Rank(NamedTuple):
    priority: Priority
    earliness: int


class _State:
    def __init__(self) -> None:
        # By thread, those that are held.
        self.held: dict[int, _Rank] = {}
        # Where the threads stood when they were last all idle. A hand-over may have woken one since.
        self.idle_at: dict[int, tuple[int, int]] | None = None


_state = _State()
_arrivals = count()
_patience_with: WeakKeyDictionary[threading.Thread, float] = WeakKeyDictionary()
_patience_at: dict[Place, float] = {}
os.register_at_fork(after_in_child=lambda: _state.held.clear())


def other_threads() -> list[threading.Thread]:
    if not _thread._count():
        return []
    own = threading.get_ident()
    return [thread for thread in threading.enumerate() if thread.ident != own]


def note_hand_over() -> None:
    _state.idle_at = None


def let_others_run(lock: _thread.RLock, priority: Priority) -> None:
    """Return when no other thread can go further. The caller holds `lock`, which is let go of meanwhile."""
    if not _state.held and _state.idle_at == _positions():
        return
    own = threading.get_ident()
    depth = lock._release_save()  # type: ignore[attr-defined]
    try:
        rank = _state.held[own] = _Rank(priority, -next(_arrivals))
        _wait_until_idle(rank, place(here()))
    finally:
        _state.held.pop(own, None)
        lock._acquire_restore(depth)  # type: ignore[attr-defined]


def _wait_until_idle(rank: _Rank, line: Place) -> None:
    start = time.monotonic()
    patience = _patience_at.get(line, PATIENCE_SECONDS)
    last_idle = None
    while patience > _LEAST_PATIENCE_SECONDS:
        busy = [thread for thread in _awaited_threads() if _is_busy(thread, rank)]
        if busy:
            last_idle = None
            time.sleep(_PAUSE_SECONDS)
        else:
            # A thread that waits for Python's interpreter lock looks idle too, but not twice at one place.
            positions = _positions()
            if positions == last_idle:
                _state.idle_at = positions if len(_state.held) == 1 else None
                return
            last_idle = positions
        if time.monotonic() - start > min(patience, max(map(_patience_for, busy), default=patience)):
            _patience_at[line] = patience / 4
            for thread in busy:
                _patience_with[thread] = _patience_for(thread) / 4
            return


def _patience_for(thread: threading.Thread) -> float:
    return _patience_with.get(thread, PATIENCE_SECONDS)


def _awaited_threads() -> list[threading.Thread]:
    return [thread for thread in other_threads() if _patience_for(thread) > _LEAST_PATIENCE_SECONDS]


def _is_busy(thread: threading.Thread, rank: _Rank) -> bool:
    """Whether it can go further without the thread that has this rank."""
    if thread.ident is None:
        return True  # It is starting.
    held = _state.held.get(thread.ident)
    if held is not None:
        return held < rank
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb", buffering=0) as file:
            after_name = file.read().rpartition(b") ")[2]
    except OSError:  # It has ended, or the system is not Linux.
        return False
    return after_name[:1] in (b"R", b"D")  # It is running, or waits for a disk.


def _positions() -> dict[int, tuple[int, int]]:
    """The instruction that each awaited thread is at, unless it is held."""
    awaited = {thread.ident for thread in _awaited_threads()} - _state.held.keys()
    frames = sys._current_frames()
    # This frame would refer to itself, and keep its callers' tensors alive until the next garbage collection.
    del frames[threading.get_ident()]
    return {ident: (id(frame.f_code), frame.f_lasti) for ident, frame in frames.items() if ident in awaited}
