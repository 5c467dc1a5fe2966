"""Dropout from a seed. The CPU's own kernel is slower, and draws from a generator that other threads share."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from npusim.torch._compat import private


def kept(like: Tensor, rate: float, seed: int) -> Tensor:
    """Which elements survive, as a mask with the shape and order of `like`."""
    count = like.numel()
    bits = np.random.SFC64(seed % 2**64).random_raw(-(-count // 2)).view(np.uint32)[:count]
    strides = torch.empty_like(like, dtype=torch.bool).stride()
    return private.from_numpy(bits >= int(rate * 2**32)).as_strided(like.shape, strides)


def scaled(values: Tensor, mask: Tensor, rate: float) -> Tensor:
    """What dropout makes of values, given its mask."""
    # Through bytes, which the CPU converts several times faster than booleans.
    return mask.view(torch.uint8).to(values.dtype).mul_(values).mul_(1 / (1 - rate) if rate < 1 else 0.0)


def dropout(values: Tensor, rate: float, train: bool | None, *, seed: int) -> tuple[Tensor, Tensor]:
    rate = 0.0 if train is False else rate
    mask = kept(values, rate, seed)
    return scaled(values, mask, rate), mask
