"""Carry the findings of a program's child processes into its own report."""

import os
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from npurt import Finding, Instrument, Runtime, Supervisor


@dataclass(frozen=True)
class Mailbox(Instrument):
    """A file to which children add each finding at once, since a pool's workers are ended without notice."""

    path: str
    parent: int

    def subscribe(self, runtime: Runtime) -> None:
        """Send the findings that a simulation makes in any process but the parent."""
        runtime.instruments.add(self)

    def finding_made(self, finding: Finding) -> None:
        if os.getpid() != self.parent:
            with suppress(FileNotFoundError):  # The child has outlived the run.
                descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
                os.write(descriptor, pickle.dumps(finding))
                os.close(descriptor)

    def deliver(self, supervisor: Supervisor) -> None:
        """Add what has arrived to the parent's findings, with no link to its trace."""
        with open(self.path, "rb") as file:
            while file.peek():
                finding = pickle.load(file)
                key = finding.kind, tuple(finding.sites)
                describe = partial(
                    replace, finding, message=f"in a child process, {finding.message}", tasks=()
                )
                supervisor.default_runtime().findings.add(key, describe)

    def close(self) -> None:
        if os.getpid() == self.parent:
            with suppress(FileNotFoundError):
                os.unlink(self.path)


#: Where a child that is started now sends its findings, if anything gathers them.
mailboxes: list[Mailbox] = []


@contextmanager
def gathering() -> Iterator[Mailbox]:
    descriptor, path = tempfile.mkstemp(prefix="npusim-")
    os.close(descriptor)
    mailboxes.append(mailbox := Mailbox(path, os.getpid()))
    try:
        yield mailbox
    finally:
        mailboxes.pop()
        mailbox.close()
