"""The processes that simulated tests start. See Note [Child processes]."""

from __future__ import annotations

import os
from collections.abc import Hashable

import npusim.torch
from npurt import Finding, Instrument, current_defaults, instrument_every_runtime
from npusim._runner import launching
from npusim._runner.children import Children
from npusim._runner.sending import Sender, Settings


class ChildrenOfTests(Instrument):
    """One mailbox serves the session, since a wider fixture's child outlives the test that starts it."""

    def __init__(self, spelling: str | None) -> None:
        self._spelling = spelling
        self._process = os.getpid()
        self._settings = self._current_settings()
        self._children = Children(self._settings)
        self._reported: set[Hashable] = set()
        #: The children that were not checked, each with the reason.
        self.unchecked: list[str] = []
        instrument_every_runtime(lambda _: self)

    def start_test(self) -> None:
        if (settings := self._current_settings()) != self._settings:
            self._settings = settings
            settings.save(self._children.mailbox)
        launching.lead_children_to(self._children.mailbox.folder)

    def end_test(self) -> None:
        launching.lead_children_to(self._children.outer_folder)

    def close(self) -> None:
        self._children.close()

    def new_errors(self) -> list[str]:
        errors = []
        for part in self._children.reports(with_running=False):
            if part.unchecked and self._is_new((part.process, part.unchecked)):
                self.unchecked.append(f"{part.process}, {part.unchecked}")
            for finding in part.findings:
                is_error = finding.severity == "error" and not finding.suppressed
                if is_error and self._is_new((part.process, finding.kind, *finding.sites)):
                    errors.append(str(finding))
        return errors

    def finding_made(self, finding: Finding) -> None:
        """A fork goes on with the test's own simulation."""
        if os.getpid() != self._process:
            Sender(self._children.mailbox, is_fork=True).finding_made(finding)

    def _is_new(self, key: Hashable) -> bool:
        is_new = key not in self._reported
        self._reported.add(key)
        return is_new

    def _current_settings(self) -> Settings:
        return Settings(current_defaults(), npusim.torch.installed() or self._spelling)
