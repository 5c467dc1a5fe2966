"""Sample values, and PyTorch's answers for them."""

import functools
import warnings

import numpy as np
import torch

from npusim._kernels import from_values, to_values
from npusim._layout import dtypes

NUMBERS = [each for each in dtypes.ALL if each.kind in ("bool", "signed", "unsigned", "float", "complex")]
TORCH_NUMBERS = [each for each in NUMBERS if hasattr(torch, each.name)]


def name(dtype):
    return dtype.name


def raw(array):
    """One row of bytes for each element."""
    return np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)


def to_torch(array, dtype):
    return torch.from_numpy(raw(array).reshape(-1)).view(getattr(torch, dtype.name))


def from_torch(tensor, dtype):
    return tensor.view(torch.uint8).numpy().view(dtype.carrier)


def torch_cast(array, to, of):
    with warnings.catch_warnings(action="ignore"):
        return from_torch(to_torch(array, of).to(getattr(torch, to.name)), to)


@functools.cache
def samples(dtype):
    """Every value of a type of up to 16 bits. For wider ones: random bits, ties and every type's edges."""
    if dtype is dtypes.bool:
        return np.arange(256) % 3 == 0
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype.carrier)
    rng = np.random.default_rng(0)
    if dtype.is_complex:
        part = rng.permutation(samples(dtype.to_real()))[:16384]
        part[rng.random(part.size) < 0.2] = 0
        return part.view(dtype.carrier)
    # Powers of two, and the ties of floats with each of these mantissa widths, rounding down and up.
    fractions = [1] + [1 + odd * 2.0 ** -(bits + 1) for bits in (0, 1, 2, 3, 7, 10, 23) for odd in (1, 3)]
    fractions += [2 - 2.0**-bits for bits in range(1, 13)]
    exponents = (
        np.r_[-150:-120, -30:66, 120:128] if dtype.is_floating_point else np.r_[0 : 8 * dtype.itemsize]
    )
    edges = np.outer(2.0**exponents, fractions).ravel()
    if dtype.is_floating_point:
        edges = np.r_[edges, 2.0 ** np.arange(64) + 1, 0, np.inf, np.nan, 464]
    bits = from_values(np.r_[edges, -edges], dtype).view(f"u{dtype.itemsize}")
    noise = rng.integers(0, 256**dtype.itemsize, 4096, bits.dtype)
    if dtype is dtypes.float32:
        # Each tie of each float of eight bits or fewer is among these.
        bits = np.r_[bits, np.arange(1 << 13, dtype=np.uint32) << 19]
    return np.r_[bits - 1, bits, bits + 1, noise].view(dtype.carrier)


def is_defined(array, to, of):
    """Which elements C++ defines the cast of, worked out in extended precision."""
    if of.kind not in ("float", "complex") or to.kind not in ("signed", "unsigned"):
        return np.ones(array.shape, bool)
    with np.errstate(invalid="ignore"):
        whole = np.trunc(to_values(array, of).real.astype(np.longdouble))
    limits = np.iinfo(to.carrier)
    return (whole >= limits.min) & (whole < float(limits.max + 1))
