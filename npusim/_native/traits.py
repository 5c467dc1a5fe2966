"""What marks a meta, zero, read-only, quantized or named tensor. An ordinary tensor's `traits` is None."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from npusim._native import names as naming
from npusim._native.geometry import Move, wrap_dim
from npusim._native.names import Names
from npusim._simulation.devices import META

if TYPE_CHECKING:
    from npusim._layout import Layout
    from npusim._native.quantizer import Quantizer
    from npusim._native.tensor import Tensor

Dim = int | str


@dataclass(frozen=True, eq=False)
class Traits:
    meta: bool = False
    """It has a shape and nothing else."""
    zero: bool = False
    """It is known to be all zeros, and has no memory."""
    read_only: bool = False
    """It shares the memory of a read-only array."""
    names: Names | None = None
    quantizer: Quantizer | None = None

    def of_view(self, base: Layout, move: Callable[[Layout], Move]) -> Traits:
        origins = move(base).origins
        names = self.names
        if names is not None:
            if origins is None:
                raise RuntimeError(
                    "a view that merges or cuts up dimensions is not supported with named tensors. "
                    "Please drop names via `tensor = tensor.rename(None)` first."
                )
            names = tuple(None if origin is None else names[origin] for origin in origins)
        quantizer = self.quantizer and self.quantizer.of_view(base, move)
        return replace(self, names=names if any(names or ()) else None, quantizer=quantizer)


PLAIN = Traits()


def traits_of(tensor: Tensor) -> Traits:
    return tensor.traits or PLAIN


def marked(tensor: Tensor, **changes: Any) -> Tensor:
    """Change some of a tensor's traits, and return it."""
    if not any(changes.get("names") or ()) and "names" in changes:
        changes["names"] = None
    traits = replace(traits_of(tensor), **changes)
    tensor.traits = traits if any(vars(traits).values()) else None
    return tensor


def device_of(tensor: Tensor) -> int:
    return META if tensor.traits is not None and tensor.traits.meta else tensor.storage.device


def names_of(tensor: Tensor) -> Names:
    return traits_of(tensor).names or (None,) * len(tensor.layout.shape)


def dim_of(tensor: Tensor, dim: Dim) -> int:
    """The position of a dimension given by name or by a number that may be negative."""
    if isinstance(dim, str):
        return naming.position_of(dim, names_of(tensor))
    return wrap_dim(operator.index(dim), len(tensor.layout.shape))


def check_writable(tensor: Tensor) -> None:
    traits = tensor.traits
    if traits is not None and traits.zero:
        raise RuntimeError(
            "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, "
            "if you want a mutable zero tensor."
        )
    if traits is not None and traits.read_only:
        raise RuntimeError("this tensor shares the memory of a read-only array; clone() it to write to it")
