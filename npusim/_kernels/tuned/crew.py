"""Threads that share out the boxes of a copy.

A megabyte is copied in less time than it takes to wake a thread, so helpers spin in machine code for a
moment after each job before they go to sleep. Every thread has its own share of the boxes, the same from
one copy to the next so that they stay in its cache, and then takes what is left of the others'. The caller
thus never waits for a helper that is asleep: at worst it copies everything itself.

numba's own thread pools are not used: which one a process gets depends on its libraries, and one aborts
after a fork and another when two threads call it.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
import threading
from collections.abc import Callable

import numba
import numpy as np

from npusim._kernels.casts import Array
from npusim._kernels.tuned.machine import (
    OPTIONS,
    atomic_add,
    atomic_read,
    call,
    compile_function,
    sched_yield,
    words,
)

MAX_THREADS = 16
# About a tenth of a millisecond. Yielding instead would lose the core to PyTorch's idle threads, which spin.
_SPINS = 300_000
_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None)  # Linux only.

# A job is an array of int64: these, then the boxes' offsets, then the argument of `copy_box`.
_COPY_BOX, _BOXES, _THREADS, _OFFSETS = range(4)
# So is the board where the current job is posted. The first word is the gate: 1 while the job is open, plus
# 2 for each helper at work. Then come the counts of boxes taken from each share, a cache line apart.
_SERIAL, _JOB, _DST, _SRC, _UNDEFINED = range(1, 6)
_SPACING = 16
# numpy's ABI puts an array's address right after the object header. Reading it here saves a microsecond.
_DATA = object.__basicsize__ // 8


def make_job(copy_box: int, boxes: Array, argument: Array, threads: int) -> Array:
    """A job that calls `copy_box(dst, src, argument)` at each pair of offsets in `boxes`."""
    return np.concatenate([[copy_box, len(boxes), threads], boxes.ravel(), argument], dtype=np.int64)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)  # type: ignore[untyped-decorator]
def _work(board: int, seat: int) -> None:
    posted = words(board)
    job, dst, src = words(posted[_JOB]), posted[_DST], posted[_SRC]
    boxes, threads = job[_BOXES], job[_THREADS]
    argument = posted[_JOB] + 8 * (_OFFSETS + 2 * boxes)
    for turn in range(threads):
        share = (seat + turn) % threads
        first, last = boxes * share // threads, boxes * (share + 1) // threads
        while True:
            box = first + atomic_add(board + 8 * _SPACING * (share + 1), 1)
            if box >= last:
                break
            entry = _OFFSETS + 2 * box
            if call(job[_COPY_BOX], dst + job[entry], src + job[entry + 1], argument):
                posted[_UNDEFINED] = 1


def _lead(board_array: int, job_array: int, dst_array: int, src_array: int) -> int:
    """Post a job, work on it, and see the helpers out. True if a cast was undefined."""
    board = words(board_array)[_DATA]
    posted = words(board)
    posted[_JOB] = words(job_array)[_DATA]
    posted[_DST] = words(dst_array)[_DATA]
    posted[_SRC] = words(src_array)[_DATA]
    posted[_UNDEFINED] = 0
    for share in range(words(posted[_JOB])[_THREADS]):
        posted[_SPACING * (share + 1)] = 0
    atomic_add(board, 1)
    if words(posted[_JOB])[_THREADS] > 1:
        atomic_add(board + 8 * _SERIAL, 1)
    _work(board, 0)
    atomic_add(board, -1)
    while atomic_read(board):
        sched_yield()
    undefined: int = posted[_UNDEFINED]
    return undefined


def _help(board: int, seat: int) -> int:
    """Join in each job that is posted, and return once none has been for a while."""
    seen, idle = -1, 0
    while idle < _SPINS:
        serial = atomic_read(board + 8 * _SERIAL)
        if serial == seen:
            idle += 1
            continue
        seen, idle = serial, 0
        if atomic_add(board, 2) & 1:
            _work(board, seat)
        atomic_add(board, -2)
    return 0


def _new_board() -> Array:
    return np.zeros((MAX_THREADS + 1) * _SPACING, np.int64)


class Crew:
    """The process's helper threads. They start on first need, and a forked child starts its own."""

    def __init__(self) -> None:
        self._compiled = lead, help_ = compile_function(_lead), compile_function(_help)
        takes_arrays = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.py_object] * 4)
        self._lead: Callable[[Array, Array, Array, Array], bool] = takes_arrays(lead.address)
        self._help = help_.ctypes
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._board = _new_board()
        self._busy = threading.Lock()
        self._alarms: list[threading.Lock] = []
        self._helper_ids: list[int] = []
        self._avoided_core = -1

    def run(self, job: Array, threads: int, dst: Array, src: Array) -> bool:
        """Do a job that was made for this many threads. True if a cast was undefined."""
        if self._busy.locked():
            # Another thread has the helpers. Nobody watches a new board, so this one does every share.
            return self._lead(_new_board(), job, dst, src)
        with self._busy:
            if threads > 1:
                self._wake(threads - 1)
            return self._lead(self._board, job, dst, src)

    def _wake(self, helpers: int) -> None:
        while len(self._alarms) < helpers:
            self._hire()
        if _current_core and _current_core() != self._avoided_core:
            self._avoid(_current_core())
        for alarm in self._alarms[:helpers]:
            if alarm.locked():
                alarm.release()

    def _hire(self) -> None:
        self._alarms.append(threading.Lock())
        # Bare threads neither hold up the exit nor appear among the program's own. If the system has none
        # to spare, the others take that share.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._serve, (self._board, len(self._alarms), self._alarms[-1]))

    def _avoid(self, core: int) -> None:
        """Keep the helpers off the caller's core, where Linux tends to wake them."""
        self._avoided_core = core
        for helper in self._helper_ids:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(helper, os.sched_getaffinity(0) - {core})

    def _serve(self, board: Array, seat: int, alarm: threading.Lock) -> None:
        self._helper_ids.append(threading.get_native_id())
        self._avoided_core = -1
        address = board.ctypes.data
        while alarm.acquire():
            self._help(address, seat)
