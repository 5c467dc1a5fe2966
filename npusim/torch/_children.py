"""Carry the front end into a spawned process. Unpickling imports this module, so it must not import torch."""

from collections.abc import Callable
from typing import Any

from npurt import Supervisor, current_defaults

# The options that a child takes from its parent.
_INHERITED = ("alloc_conf", "data", "devices", "memory", "profile", "seed", "suppress")


class ChildSetUp:
    """Sets up the process that unpickles it like the one that pickled it. `install` is called there."""

    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install

    def __reduce__(self) -> tuple[Any, ...]:
        defaults = current_defaults()
        inherited = {name: defaults[name] for name in _INHERITED if name in defaults}
        # Outside a run, nobody would see the findings that a child collects, so it is left to raise them.
        if defaults.get("on_finding") == "ignore":
            inherited["on_finding"] = "ignore"
        return _set_up, (self._install, inherited)


def _set_up(install: Callable[[], None], defaults: dict[str, Any]) -> None:
    from npusim._runner.supervision import supervisions  # Only a spawned child needs it.

    if not supervisions:  # The child of a run has its settings already.
        Supervisor(**defaults).__enter__()  # for the rest of the process's life
    install()
