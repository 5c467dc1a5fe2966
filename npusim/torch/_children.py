"""Carry the front end into a spawned process. Unpickling imports this module, so it must not import torch."""

from typing import Any

from npurt import Supervisor, current_defaults
from npusim._runner.children import Mailbox, mailboxes
from npusim.torch import install_on_import

# What describes the machine and the run.
_INHERITED = ("alloc_conf", "data", "devices", "memory", "profile", "seed", "suppress")


class ChildSetUp:
    """Sets up the process that unpickles it like the one that pickled it."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __reduce__(self) -> tuple[Any, ...]:
        defaults = current_defaults()
        inherited = {name: defaults[name] for name in _INHERITED if name in defaults}
        # Findings that nothing would gather are raised.
        if mailboxes or defaults.get("on_finding") == "ignore":
            inherited["on_finding"] = defaults.get("on_finding")
        return _set_up, (self._spelling, inherited, mailboxes[-1] if mailboxes else None)


def _set_up(spelling: str, defaults: dict[str, Any], mailbox: Mailbox | None) -> None:
    if mailbox is not None:
        mailboxes.append(mailbox)
    on_start = None if mailbox is None else mailbox.subscribe
    Supervisor(on_start, **defaults).__enter__()  # for the rest of the process's life
    install_on_import(spelling)
