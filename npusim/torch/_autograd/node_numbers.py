"""Keeps threads' autograd node numbers apart, so that a node's number tells which thread made it.

PyTorch counts from 0 in every thread, and shows Python neither a node's thread nor a way to set the count. So
the count is found among the library's thread-local variables, and moved. Numbers still rise within a thread,
which is all that the engine asks of them.
"""

from __future__ import annotations

import ctypes
import itertools
import platform
from functools import cache
from pathlib import Path

import torch

from npusim.torch._compat import private

RANGE_BITS = 36

_RTLD_DI_TLS_DATA = 10
_TAKE_A_NUMBER = "_ZN2at15sequence_number17get_and_incrementEv"
_WORDS_SEARCHED = 1024

_ranges = itertools.count(1)


def range_of(number: int) -> int:
    """Range 0 is shared by all the threads that have not claimed one."""
    return number >> RANGE_BITS


def claim_range() -> None:
    """Move this thread's count to the start of a new range. Without glibc it stays where it is."""
    if (count := _find_count()) is not None:
        count.value = next(_ranges) << RANGE_BITS


def _find_count() -> ctypes.c_uint64 | None:
    if (library := _library()) is None:
        return None
    take_a_number, block = library[_TAKE_A_NUMBER], ctypes.c_void_p()
    take_a_number()  # A thread's block is made at its first use.
    ctypes.pythonapi.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_TLS_DATA, ctypes.byref(block))
    for index in range(_WORDS_SEARCHED if block.value else 0):
        word = ctypes.c_uint64.from_address((block.value or 0) + 8 * index)
        if word.value == private.next_node_number():
            take_a_number()
            if word.value == private.next_node_number():
                return word
    return None


@cache
def _library() -> ctypes.PyDLL | None:
    path = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    return ctypes.PyDLL(str(path)) if platform.libc_ver()[0] == "glibc" and path.exists() else None
