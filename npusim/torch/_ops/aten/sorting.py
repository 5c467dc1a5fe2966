"""Sorting, searching and counting."""

from __future__ import annotations

from typing import Any

import torch

from npusim.torch._ops.spec import Arguments, define, everywhere


def _histogram(values: torch.Tensor, *args: Any) -> torch.Tensor:
    """CUDA's `histc` also counts integers, which mixtures of experts rely on."""
    if values.is_floating_point():
        return values.histc(*args)
    return values.double().histc(*args).to(values.dtype)


def _has_no_range(arguments: Arguments) -> bool:
    """The host then reads the least and the greatest value."""
    return bool(arguments.get("min", 0) == arguments.get("max", 0))


define("histc", waits_after=everywhere(_has_no_range))
define("histc.default", cpu_kernel=_histogram)
define("bincount masked_select nonzero", rereads_operands=True)
