"""Warnings that point at the user's line, however deep in npusim they arise."""

import functools
import warnings

from npurt import sites


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    place = sites.place(sites.here())
    warnings.warn_explicit(message, category, place.file, place.line)


@functools.cache
def warn_once(message: str) -> None:
    """Warn once in the life of the process, as PyTorch's `TORCH_WARN_ONCE` does."""
    warn(message)
