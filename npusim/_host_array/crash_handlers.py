"""Keeps a handler for crashes from taking an access to a guarded page for one."""

import faulthandler  # noqa: F401  (it must be imported to be patched)
from collections.abc import Callable
from typing import Any

from npurt import keep_signal_handlers
from npusim import _patches


def stay_ahead_of(target: str) -> None:
    """Patch a function that sets a handler for SIGSEGV. Real crashes still reach that handler."""

    @_patches.wrap(target)
    def set_handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            keep_signal_handlers()
