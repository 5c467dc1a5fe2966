"""Names each error on standard error as soon as it is found, since no report follows a crash."""

import os
from contextlib import suppress

from npurt import Finding, Instrument
from npusim.report.wording import printable


class Notices(Instrument):
    def __init__(self) -> None:
        #: The lines that have been written.
        self.given: set[str] = set()
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.dup(2)  # The program may redirect its own.

    def finding_made(self, finding: Finding) -> None:
        if finding.severity != "error" or finding.suppressed:
            return
        lines = dict.fromkeys(f"{site.file}:{site.line}" for site in finding.sites if not site.is_allocation)
        text = printable(f"npusim: found {finding.kind} at {' and '.join(lines)}\n")
        if text not in self.given:
            self.given.add(text)
            with suppress(OSError):
                os.write(self._descriptor, text.encode(errors="backslashreplace"))
