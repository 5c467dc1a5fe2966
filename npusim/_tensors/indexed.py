"""The bytes that an indexed access touches of a view."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from npurt import Region, regions
from npusim._layout import Layout
from npusim._tensors.storage import Array


class Selection(NamedTuple):
    """`pick` takes an array of the view's shape, and returns the elements that the access touches.

    If it takes whole slices along one dimension, `sliced_dim` says which. It must then also work on an array
    in which later dimensions have size 1.
    """

    pick: Callable[[Array], Array]
    sliced_dim: int | None = None


def selected_region(layout: Layout, address: int, selection: Selection) -> Region:
    shape = list(layout.shape)
    width = layout.itemsize
    if selection.sliced_dim is not None:
        # A contiguous row is one run of bytes, and needs no address for each element.
        for dim in reversed(range(selection.sliced_dim + 1, len(shape))):
            if layout.byte_strides[dim] == width:
                width *= shape[dim]
                shape[dim] = 1
    return regions.selected(address, width, shape, layout.byte_strides, selection.pick)
