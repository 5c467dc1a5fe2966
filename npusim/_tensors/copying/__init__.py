"""The copy planner. Every copy that either front end makes is decided and issued here."""

from npusim._tensors.copying.conversion import (
    clone,
    clone_preserving_strides,
    convert,
    format_cast,
    in_format_of,
    read_scalar,
    upload_scalar,
)
from npusim._tensors.copying.planner import copy, copy_ignoring_overlaps
from npusim._tensors.copying.private_formats import (
    bytes_in_base_format,
    empty_with_format,
    get_format,
    in_base_formats,
    storage_for_view,
    to_base_format,
)
from npusim._tensors.copying.sharing import check_elementwise, repeats_own_slice

__all__ = [
    "bytes_in_base_format",
    "check_elementwise",
    "clone",
    "clone_preserving_strides",
    "convert",
    "copy",
    "copy_ignoring_overlaps",
    "empty_with_format",
    "format_cast",
    "get_format",
    "in_base_formats",
    "in_format_of",
    "read_scalar",
    "repeats_own_slice",
    "storage_for_view",
    "to_base_format",
    "upload_scalar",
]
