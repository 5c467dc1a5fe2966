"""Carry the front end into a spawned process. Unpickling imports this module, so it must not import torch."""

from collections.abc import Callable
from typing import Any

from npurt import Supervisor, current_defaults
from npusim._runner.children import Mailbox, mailboxes

# The options that a child takes from its parent.
_INHERITED = ("alloc_conf", "data", "devices", "memory", "profile", "seed", "suppress")


class ChildSetUp:
    """Sets up the process that unpickles it like the one that pickled it. `install` is called there."""

    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install

    def __reduce__(self) -> tuple[Any, ...]:
        defaults = current_defaults()
        inherited = {name: defaults[name] for name in _INHERITED if name in defaults}
        # With no mailbox, nobody would see the findings that a child collects, so it is left to raise them.
        if mailboxes or defaults.get("on_finding") == "ignore":
            inherited["on_finding"] = defaults.get("on_finding")
        mailbox = mailboxes[-1] if mailboxes else None
        return _set_up, (self._install, inherited, mailbox)


def _set_up(install: Callable[[], None], defaults: dict[str, Any], mailbox: Mailbox | None) -> None:
    on_start = None
    if mailbox is not None:
        mailboxes.append(mailbox)
        on_start = mailbox.subscribe
    Supervisor(on_start, **defaults).__enter__()  # for the rest of the process's life
    install()
