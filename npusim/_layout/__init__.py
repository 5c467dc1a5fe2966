"""How a tensor's elements lie in memory, apart from any particular memory."""

from npusim._layout.memory_format import MemoryFormat, in_format, is_contiguous, like, suggest_memory_format
from npusim._layout.strided import MAX_DIMS, Layout, Shape, contiguous, contiguous_strides, strided

__all__ = [
    "MAX_DIMS",
    "Layout",
    "MemoryFormat",
    "Shape",
    "contiguous",
    "contiguous_strides",
    "in_format",
    "is_contiguous",
    "like",
    "strided",
    "suggest_memory_format",
]
