"""What keeps a run's findings from being lost when its process is killed or crashes."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from npurt import Finding, Instrument
from npusim.report.wording import printable

TERMINATED = 128 + signal.SIGTERM


class Notices(Instrument):
    """Names each error on standard error as soon as it is found, since no report follows a crash."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.dup(2)  # The program may redirect its own.

    def finding_made(self, finding: Finding) -> None:
        if finding.severity != "error" or finding.suppressed:
            return
        lines = dict.fromkeys(f"{site.file}:{site.line}" for site in finding.sites if not site.is_allocation)
        text = printable(f"npusim: found {finding.kind} at {' and '.join(lines)}\n")
        if text not in self._given:
            self._given.add(text)
            with suppress(OSError):
                os.write(self._descriptor, text.encode(errors="backslashreplace"))


@contextmanager
def before_termination(*last_steps: Callable[[], object]) -> Iterator[None]:
    """On SIGTERM, take these steps and then die of it. The program sees no exception that it could catch."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(number: int, frame: object) -> None:
        stand_down()
        try:
            for step in last_steps if os.getpid() == process else ():
                step()
        finally:
            os.kill(os.getpid(), number)

    def stand_down() -> None:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    process = os.getpid()
    signal.signal(signal.SIGTERM, terminate)
    # A pool ends its workers with SIGTERM, and one that is blocked in C would never run a handler.
    os.register_at_fork(after_in_child=stand_down)
    try:
        yield
    finally:
        stand_down()
