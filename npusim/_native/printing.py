"""`repr(tensor)`. As in PyTorch, printing a device tensor downloads it, which waits for its stream."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from npurt import HOST, NoDataError
from npusim._native import interop
from npusim._native.arguments import NUMBER_DTYPES
from npusim._native.operators import materialized
from npusim._native.traits import device_of, traits_of

if TYPE_CHECKING:
    from npusim._native.tensor import Tensor


def describe(input: Tensor) -> str:
    layout = input.layout
    traits = traits_of(input)
    body = None if traits.meta else _elements(input)
    parts = [body or "..."]
    if device_of(input) != HOST:
        parts.append(f"device='{input.device}'")
    if body is None or (not layout.numel and len(layout.shape) != 1):
        parts.append(f"size={layout.shape}")
    if layout.dtype not in NUMBER_DTYPES.values() or (
        body in (None, "[]") and layout.dtype.name != "float32"
    ):
        parts.append(f"dtype={layout.dtype}")
    if traits.quantizer is not None:
        parts.append(f"quantization_scheme={traits.quantizer.scheme}")
        parts.append(f"scale={traits.quantizer.scales.tolist()}")
        parts.append(f"zero_point={traits.quantizer.zero_points.tolist()}")
    if traits.names is not None:
        parts.append(f"names={traits.names}")
    return f"tensor({', '.join(parts)})"


def _elements(input: Tensor) -> str | None:
    with suppress(NoDataError):
        if input.layout.dtype.kind in ("packed", "opaque"):
            values = materialized(input).cpu().host_array(False, "printing")
        else:
            values = np.asarray(interop.values(input, "printing"))
        return np.array2string(values, precision=4, separator=", ", prefix="tensor(", max_line_width=80)
    return None
