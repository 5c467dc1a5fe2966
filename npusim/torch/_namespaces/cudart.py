"""What `torch.cuda.cudart()` returns: the calls that pin memory in place. The others are refused."""

from __future__ import annotations

import operator
from enum import IntEnum
from typing import Any

import torch

from npurt import Registration, register_pinned, unregister_pinned
from npusim.torch._backend import pinned
from npusim.torch._namespaces import addresses, refusals

_ALL_FLAGS = 0xF


class cudaError(IntEnum):
    success = 0
    invalidValue = 1
    hostMemoryAlreadyRegistered = 712
    hostMemoryNotRegistered = 713


_MESSAGES = {
    cudaError.success: "no error",
    cudaError.invalidValue: "invalid argument",
    cudaError.hostMemoryAlreadyRegistered: "part or all of the requested memory range is already mapped",
    cudaError.hostMemoryNotRegistered: "pointer does not correspond to a registered memory region",
}
_CODES = {
    Registration.DONE: cudaError.success,
    Registration.BAD_RANGE: cudaError.invalidValue,
    Registration.ALREADY_PINNED: cudaError.hostMemoryAlreadyRegistered,
}


class CudaRuntime:
    cudaError = cudaError

    @staticmethod
    def cudaHostRegister(address: int, nbytes: int, flags: int) -> Any:
        if flags & ~_ALL_FLAGS:
            return cudaError.invalidValue
        outcome = register_pinned(operator.index(address), operator.index(nbytes))
        # The tensor was made before its memory was pinned, so nothing watches its operators yet.
        tensor = addresses.last_asked_tensor()
        if outcome is Registration.DONE and tensor is not None:
            pinned.watch_if_pinned(tensor)
        return _CODES[outcome]

    @staticmethod
    def cudaHostUnregister(address: int) -> Any:
        if unregister_pinned(operator.index(address)):
            return cudaError.success
        return cudaError.hostMemoryNotRegistered

    @staticmethod
    def cudaGetErrorString(error: Any) -> str:
        return _MESSAGES[error]

    # With no profiler attached, these do nothing on hardware either.
    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: cudaError.success)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return refusals.refusal(f"torch.cuda.cudart().{name}")


RUNTIME = CudaRuntime()


def cudart() -> CudaRuntime:
    return RUNTIME


def check_error(res: int) -> None:
    if res != cudaError.success:
        raise torch.cuda.CudaError(res)
