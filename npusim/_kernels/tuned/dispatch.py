"""Deciding, copy by copy, between numpy and machine code. Both give the same bytes.

Loading numba takes a good part of a second, which a short script should never pay. So numpy serves until
it has itself used about that much time, or until a program that is no longer short is seen to loop over
one large copy. The decision reads real clocks, but it changes nothing except how long the real copy takes.

Compiling happens in the calling thread. In the background it would hold the GIL just as long, and numba
would meanwhile swap the process's warning filters and hold import locks across a fork.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim._kernels.casts import Array, Cast, CopyKernel
from npusim._kernels.tuned.blocking import Axis, simplify

if TYPE_CHECKING:
    from npusim._kernels.tuned.compiler import Compiler

# Below this, finding the machine code takes about as long as numpy takes to do the copy.
SMALL_BYTES = 64 << 10
# From here on, cutting up a layout pays even if it is used only once, and a loop is worth noticing.
LARGE_BYTES = 512 << 10

# Seconds in numpy that pay for loading numba, and then for each further piece of code.
LOAD_SECONDS = 0.25
COMPILE_SECONDS = 0.05
# A thread that has used this much CPU time is not running a short script.
SHORT_SCRIPT_SECONDS = 1.5
# Repeats of a copy, from one source and with little else between them, that make a loop.
LOOP_REPEATS = 2

_LAYOUTS_KEPT = 128
# The work that numpy may spend on proving two interleaved views disjoint. Its stubs allow only 0 and -1.
_OVERLAP_EFFORT: Any = 1000

Sizes = tuple[int, ...]


class Tuner:
    """The compiler, once it has been paid for, and the account of what has been."""

    def __init__(self) -> None:
        self.numpy_seconds = 0.0
        self._compiler: Compiler | None = None
        self._failed = False
        # Never waited for: whoever finds it held uses numpy. That covers signal handlers and forks too.
        self._lock = threading.Lock()

    def tune(self, cast: Cast, axes: list[Axis], numpy_seconds: float, looping: bool) -> CopyKernel | None:
        """Machine code for a copy, if it is at hand or worth compiling for a cast that has cost this much."""
        if self._compiler is None:
            looping = looping and time.thread_time() >= SHORT_SCRIPT_SECONDS
            if not looping and self.numpy_seconds < LOAD_SECONDS:
                return None
        if self._failed or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._compile(cast, axes, looping or numpy_seconds >= COMPILE_SECONDS)
        except Exception as error:
            self._failed = True
            logging.getLogger("npusim").warning(
                "npusim: large copies will be slower: numba failed: %r", error
            )
            return None
        finally:
            self._lock.release()

    def _compile(self, cast: Cast, axes: list[Axis], paid: bool) -> CopyKernel | None:
        if self._compiler is None:
            from npusim._kernels.tuned.compiler import Compiler

            self._compiler = Compiler()
        blocking = self._compiler.block(cast, axes)
        if blocking is None or not (paid or self._compiler.has_code(cast, blocking)):
            return None
        return self._compiler.build(cast, blocking)


TUNER = Tuner()


class _Route:
    """One layout of one cast: its machine code once it has any, and until then how it has been used."""

    __slots__ = ("axes", "deadline", "repeats", "source", "tuned")

    def __init__(self, axes: list[Axis] | None) -> None:
        self.axes = axes
        self.tuned: CopyKernel | None = None
        self.source: int | None = None
        self.repeats = 0
        self.deadline = 0.0


class Dispatcher:
    """Copies with one cast, in any layout."""

    def __init__(self, cast: Cast, plain: CopyKernel, tuner: Tuner = TUNER) -> None:
        self._cast = cast
        self._plain = plain
        self._tuner = tuner
        self._numpy_seconds = 0.0
        self._route = functools.lru_cache(_LAYOUTS_KEPT)(self._new_route)

    def copy(self, dst: Array, src: Array) -> bool | None:
        if dst.nbytes < SMALL_BYTES:
            return self._plain(dst, src)
        route = self._route(dst.shape, src.shape, dst.strides, src.strides, dst.itemsize, src.itemsize)
        if not route.axes or not dst.flags.writeable or np.may_share_memory(dst, src, _OVERLAP_EFFORT):
            return self._plain(dst, src)
        if route.tuned:
            return route.tuned(dst, src)
        return self._copy_untuned(route, route.axes, dst, src)

    def _new_route(
        self, shape: Sizes, src_shape: Sizes, strides: Sizes, src_strides: Sizes, *itemsizes: int
    ) -> _Route:
        """Machine code checks no bounds, so arrays that are not as promised are left to numpy."""
        as_promised = shape == src_shape and itemsizes == (self._cast.to.itemsize, self._cast.of.itemsize)
        axes = simplify(shape, strides, src_strides, itemsizes[0]) if as_promised else None
        if self._cast.keeps_bits and axes and axes == [Axis(axes[0].size, *itemsizes)]:
            # One memcpy, which only several threads can beat.
            return _Route(axes if axes[0].size * itemsizes[0] >= LARGE_BYTES else None)
        return _Route(axes)

    def _copy_untuned(self, route: _Route, axes: list[Axis], dst: Array, src: Array) -> bool | None:
        large = max(dst.nbytes, src.nbytes) >= LARGE_BYTES
        source = src.ctypes.data if large else 0
        repeated = large and source == route.source and time.perf_counter() < route.deadline
        route.repeats = route.repeats + 1 if repeated else 0
        if large or route.source is not None:
            route.tuned = self._tuner.tune(
                self._cast, axes, self._numpy_seconds, route.repeats >= LOOP_REPEATS
            )
            if route.tuned:
                self._numpy_seconds = 0.0
                return route.tuned(dst, src)
        start = time.perf_counter()
        undefined = self._plain(dst, src)
        end = time.perf_counter()
        self._numpy_seconds += end - start
        self._tuner.numpy_seconds += end - start
        route.source, route.deadline = source, end + 10 * (end - start) + 1e-3
        return undefined
