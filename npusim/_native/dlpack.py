"""Reading a DLPack capsule. `np.from_dlpack` does the same, but refuses bfloat16 and the 8-bit floats."""

import ctypes
from typing import Any

import numpy as np

from npusim._layout import contiguous_strides, dtypes
from npusim._tensors.storage import Array

_HOST_DEVICE_TYPES = (1, 3)  # kDLCPU and kDLCUDAHost
_READ_ONLY = 1
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FIXED_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class _Memory:
    """Holds a capsule without consuming it, so that the producer frees the memory when the capsule dies."""

    def __init__(self, capsule: object, **interface: Any) -> None:
        self.capsule = capsule
        self.__array_interface__ = {"version": 3, **interface}


def imported(source: Any) -> tuple[Array, dtypes.dtype]:
    """A carrier array that shares a DLPack object's host memory, and its dtype."""
    device_type, _ = source.__dlpack_device__()
    if device_type not in _HOST_DEVICE_TYPES:
        raise BufferError(f"only host memory can be imported through DLPack, not device type {device_type!r}")
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # The protocol's own way to meet a producer that has no versions.
        capsule = source.__dlpack__()
    if _name(capsule) == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        tensor, read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    else:
        tensor, read_only = _DLTensor.from_address(_pointer(capsule, b"dltensor")), False
    name = _FIXED_TYPES.get(tensor.code, f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}")
    dtype = dtypes.BY_NAME.get(name)
    if dtype is None or (tensor.lanes, tensor.bits) != (1, 8 * dtype.itemsize):
        raise BufferError(
            f"no dtype matches DLPack type {tensor.code} of {tensor.lanes} × {tensor.bits} bits"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype.carrier), dtype
    strides = tensor.strides[: tensor.ndim] if tensor.strides else contiguous_strides(shape)
    memory = _Memory(
        capsule,
        data=(tensor.data + tensor.byte_offset, read_only),
        shape=shape,
        strides=tuple(stride * dtype.itemsize for stride in strides),
        typestr=dtype.carrier.str,
    )
    return np.asarray(memory), dtype
