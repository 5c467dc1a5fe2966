"""The waits that order a simulation's work, kept so that an assertion can show them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from npurt import WAIT, Instrument, Point, Runtime, Site, Stream, Task, sites

_KEPT_LINKS = 100_000


class Link(NamedTuple):
    """One wait. All that `waiter` does after the task id `since` comes after `awaited`. None is the host."""

    awaited: Task
    waiter: Stream | None
    since: int
    site: Site

    def __str__(self) -> str:
        return f"{self.waiter or 'the host'} waits for {self.awaited.stream} at {sites.place(self.site)}"


class _Reached(NamedTuple):
    """A stream, or the host, comes after some task from the id `since` on, because of these waits."""

    since: int
    links: list[Link]


class WaitHistory(Instrument):
    """A simulation's waits, from its first `work` block on. Older ones cannot order two tasks of such blocks."""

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
        reached: dict[Stream | None, _Reached] = {first.stream: _Reached(first.id, [])}
        for link in self.links:
            source = reached.get(link.awaited.stream)
            if source is None or source.since > link.awaited.id:
                continue  # The awaited task does not come after `first`.
            if link.since <= issued_after and link.waiter not in reached:
                reached[link.waiter] = _Reached(link.since, [*source.links, link])
        end = reached.get(stream) or reached.get(None)
        return [] if end is None else end.links

    def ineffective_waits(self, first: Task, stream: Stream | None, issued_after: int) -> Iterator[str]:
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
