"""What the records of several families use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npusim._tensors.launching import Use
from npusim.torch._compat import private
from npusim.torch._ops.spec import Arguments, Kernel


def using(use: Use, names: str) -> Callable[[Arguments], dict[str, Use]]:
    """A record's `uses`, for arguments that every call uses in the same way."""
    uses = dict.fromkeys(names.split(), use)
    return lambda arguments: uses


def hidden_from_subclasses(kernel: Kernel) -> Kernel:
    """Hide what a kernel asks of its tensors from their `__torch_function__`."""

    def hidden(*args: Any, **options: Any) -> Any:
        with private.no_torch_function():
            return kernel(*args, **options)

    return hidden
