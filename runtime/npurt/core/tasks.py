"""A task: one run of a command on a stream, from its issue to its completion."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from npurt.core.commands import Command

if TYPE_CHECKING:
    from npurt.core.streams import Stream

# The value of a time that has not come yet.
NOT_YET = -1


class Gate(Protocol):
    """Something that a task waits for before it starts, such as a task on another stream."""

    @property
    def done(self) -> bool:
        """Whether the gate is open. It never closes again."""

    @property
    def end(self) -> int:
        """When it opened."""


class Task:
    """Ids rise in order of issue across the simulation, so an id also marks a point on a stream.

    The times are nanoseconds, or `NOT_YET`. `command` is None once it has been carried out, since it keeps
    memory mapped and the trace keeps the task. `op` and `site` stay.
    """

    __slots__ = (
        "command",
        "end",
        "gate",
        "id",
        "issued",
        "op",
        "site",
        "start",
        "stream",
        "submitted",
        "thread",
    )

    def __init__(
        self, id: int, command: Command, stream: Stream, thread: int, issued: int, gate: Gate | None
    ) -> None:
        self.id = id
        self.command: Command | None = command
        self.op = command.op
        self.site = command.site
        self.stream = stream
        self.gate = gate
        # The number of the host that issued it.
        self.thread = thread
        self.issued = issued
        self.submitted = self.start = self.end = NOT_YET

    @property
    def done(self) -> bool:
        """Whether it has run. That is not order: the host may not know."""
        return self.id <= self.stream.done

    @property
    def awaited(self) -> Task | None:
        """Its gate, if that is another task."""
        return self.gate if isinstance(self.gate, Task) else None

    def obstacle(self) -> Gate | None:
        """What this unfinished task waits for first, or None if it is ready to run.

        This is the one test of readiness, which every schedule uses.
        """
        if self.submitted == NOT_YET:
            return self.stream.queue.obstacle()
        head = self.stream.pending[0]
        if head is not self:
            return head
        if self.gate is not None and not self.gate.done:
            return self.gate
        return None

    def __repr__(self) -> str:
        return f"<task {self.id}: {self.op.name} on {self.stream}>"
