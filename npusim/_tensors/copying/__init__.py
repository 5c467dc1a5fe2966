"""The copy planner. Every copy that either front end makes is decided and issued here."""

from npusim._tensors.copying.conversion import (
    clone,
    clone_preserving_strides,
    convert,
    destination,
    format_cast,
    read_scalar,
    upload_scalar,
)
from npusim._tensors.copying.planner import copy, copy_ignoring_overlaps
from npusim._tensors.copying.private_formats import (
    empty_with_format,
    from_base_format,
    get_format,
    storage_for_view,
    to_base_format,
)
from npusim._tensors.copying.sharing import check_elementwise

__all__ = [
    "check_elementwise",
    "clone",
    "clone_preserving_strides",
    "convert",
    "copy",
    "copy_ignoring_overlaps",
    "destination",
    "empty_with_format",
    "format_cast",
    "from_base_format",
    "get_format",
    "read_scalar",
    "storage_for_view",
    "to_base_format",
    "upload_scalar",
]
