"""Compiling with numba, and the memory and thread primitives that it lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from npusim._kernels.tuned.vectors import WORD

# The CPU as numba sees it, which its settings can change.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_IS_X86 = binding.get_process_triple().startswith("x86")

if "+avx512bw" in _FEATURES:
    VECTOR_BYTES = 64
elif "+avx2" in _FEATURES:
    VECTOR_BYTES = 32
else:
    VECTOR_BYTES = 16
# Without these instructions, LLVM would convert float16 by calling library routines that this process may not have.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or not _IS_X86

# None of this code allocates or raises, and leaving the support for that out shortens compiling.
OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}


def compile_function(function: Callable[..., int]) -> Any:
    """A C function of int64s, kept in numba's disk cache where that is possible."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    try:
        return numba.cfunc(signature, cache=True, **OPTIONS)(function)
    except Exception:
        # There is no writable directory, the disk is full, or a cached file is damaged.
        return numba.cfunc(signature, **OPTIONS)(function)


def _primitive(result: Any, emit: Callable[..., Any], arguments: int) -> tuple[Any, Callable[..., Any]]:
    return result(*[types.int64] * arguments), lambda context, builder, signature, args: emit(builder, *args)


def _word_at(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def words(context: Any, address: Any) -> Any:
    """A pointer to the int64s at an address."""
    return _primitive(types.CPointer(types.int64), _word_at, 1)


@intrinsic  # type: ignore[untyped-decorator]
def atomic_add(context: Any, address: Any, amount: Any) -> Any:
    """Add to the int64 at an address, and return what it held before."""
    return _primitive(
        types.int64, lambda b, at, more: b.atomic_rmw("add", _word_at(b, at), more, "seq_cst"), 2
    )


@intrinsic  # type: ignore[untyped-decorator]
def atomic_read(context: Any, address: Any) -> Any:
    return _primitive(types.int64, lambda b, at: b.load_atomic(_word_at(b, at), "acquire", 8), 1)


@intrinsic  # type: ignore[untyped-decorator]
def call(context: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function of three int64s at an address."""
    pointer = ir.FunctionType(WORD, [WORD] * 3).as_pointer()
    return _primitive(types.int64, lambda b, at, *args: b.call(b.inttoptr(at, pointer), args), 4)


sched_yield = types.ExternalFunction("sched_yield", types.int32())
