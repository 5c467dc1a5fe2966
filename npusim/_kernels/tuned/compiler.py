"""Turning a cast and a layout into a copy that runs in machine code. Importing this imports numba."""

from __future__ import annotations

import functools
import os
from typing import Any

from npusim._kernels.casts import Cast, CopyKernel
from npusim._kernels.tuned import machine
from npusim._kernels.tuned.blocking import Axis, Blocking, Tile
from npusim._kernels.tuned.thread_pool import MAX_THREADS, ThreadPool, make_job
from npusim._kernels.tuned.tiles import box_argument, compile_box_copy
from npusim._layout import dtypes

# Less work than this is done by the time another thread has got to it.
BYTES_PER_THREAD = 256 << 10


def thread_count() -> int:
    """As many threads as the process has cores, or OMP_NUM_THREADS, which also rules PyTorch and numpy."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    setting = os.environ.get("OMP_NUM_THREADS", "")
    wanted = int(setting) if setting.isdecimal() else cores
    return max(1, min(wanted, cores, MAX_THREADS))


class Compiler:
    """The code compiled so far, and the threads that run it."""

    def __init__(self) -> None:
        self._pool = ThreadPool()
        self._box_copies: dict[tuple[Cast, Tile], Any] = {}

    def block(self, cast: Cast, axes: list[Axis]) -> Blocking | None:
        """How to cut up a copy, or None if this CPU cannot do its cast."""
        has_halves = dtypes.float16 in (cast.to.to_real(), cast.of.to_real())
        if has_halves and cast.to is not cast.of and not machine.CONVERTS_FLOAT16:
            return None
        return Blocking(axes, cast.to.itemsize, cast.of.itemsize, machine.VECTOR_BYTES)

    def has_code(self, cast: Cast, blocking: Blocking) -> bool:
        return (_canonical(cast), blocking.tile) in self._box_copies

    def build(self, cast: Cast, blocking: Blocking) -> CopyKernel:
        """A kernel for arrays of just this layout, which do not overlap."""
        variant = _canonical(cast), blocking.tile
        if variant not in self._box_copies:
            self._box_copies[variant] = compile_box_copy(*variant)
        walk = blocking.walk()
        threads = max(1, min(thread_count(), blocking.bytes_touched // BYTES_PER_THREAD, len(walk.boxes)))
        argument = box_argument(blocking, walk)
        job = make_job(self._box_copies[variant].address, walk.boxes, argument, threads)
        return functools.partial(self._pool.run, job, threads)


_BITS = {
    each.itemsize: each
    for each in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64, dtypes.complex128)
}


def _canonical(cast: Cast) -> Cast:
    """Copies that keep their bits share the code for their item size."""
    return Cast(_BITS[cast.to.itemsize], _BITS[cast.to.itemsize]) if cast.keeps_bits else cast
