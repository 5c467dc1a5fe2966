"""The waits that order a simulation's work, kept so that an assertion can show them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from npurt import WAIT, Instrument, Point, Runtime, Site, Stream, Task, sites

_KEPT_LINKS = 100_000


class Link(NamedTuple):
    """What `waiter` (None for the host) is given after the task id `since` follows the task `awaited`."""

    awaited: Task
    waiter: Stream | None
    since: int
    site: Site

    def __str__(self) -> str:
        return f"{self.waiter or 'the host'} waits for {self.awaited.stream} at {sites.place(self.site)}"


class WaitHistory(Instrument):
    """It starts when it is first asked for. A chain between two tasks has no link older than both."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.links: deque[Link] = deque(maxlen=_KEPT_LINKS)
        runtime.instruments.add(self)

    @classmethod
    def of(cls, runtime: Runtime) -> WaitHistory:
        return runtime.instruments.find(cls) or cls(runtime)

    def before_issue(self, task: Task) -> None:
        if task.op is WAIT and task.awaited is not None:
            self.links.append(Link(task.awaited, task.stream, task.id, task.site))

    def before_learning(self, point: Point) -> None:
        if not self.runtime.host.has_seen(point.task):
            self.links.append(Link(point.task, None, self.runtime.executor.last_id, sites.here()))

    def chain(self, first: Task, stream: Stream | None, issued_after: int) -> list[Link]:
        """The waits that put `first` before what a stream, or the host, was given after the id `issued_after`."""
        # For each stream and the host: the id from which on it follows `first`, and the chain that makes it so.
        reached: dict[Stream | None, tuple[int, list[Link]]] = {first.stream: (first.id, [])}
        for link in self.links:
            since, path = reached.get(link.awaited.stream, (link.awaited.id + 1, []))
            if link.since <= issued_after and since <= link.awaited.id and link.waiter not in reached:
                reached[link.waiter] = link.since, [*path, link]
        _, path = reached.get(stream) or reached.get(None) or (0, [])
        return path

    def near_misses(self, first: Task, stream: Stream | None, issued_after: int) -> Iterator[str]:
        """The waits that look as if they gave that order, and why they do not."""
        own = [link for link in self.links if link.waiter in (stream, None)]
        direct = [link for link in own if link.awaited.stream is first.stream]
        early = [link for link in direct if link.since <= issued_after]
        late = [link for link in direct if link.since > issued_after and link.awaited.id >= first.id]
        others = [link for link in own if link not in direct and first.id <= link.since <= issued_after]
        if early:
            point = sites.place(early[-1].awaited.site)
            yield f"{early[-1]}, but only for its work up to {point}, which comes too early"
        if others:
            yield f"{others[-1]}, but that stream had not waited for {first.stream} by then"
        if late:
            yield f"{late[0]}, but that comes too late"
