"""The chain of work that decided how long a run took, followed as tasks complete.

Whatever starts does so because something else has just ended: its own submission, the task before it on
its stream or its engine, or the task that it waited for. Each task is linked to that cause, and the host
to the task that it last waited for. The critical path is the host's chain. Links that no later work can
reach are garbage, and `compact` folds the others into sums, so memory stays bounded.

This relies on tasks completing in the order of their times, which only the timed schedule promises.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from npurt import ENGINE_NAMES, NO_ENGINE, HostStep, Item, Site, Stream, Task

HOST, QUEUE = "host", "task queue"
# Chains share most of their links, so folding one leaves sums this far apart, at which the next can stop.
_FOLD_EVERY = 128
_MOST_HOST_LINKS = 1 << 14


class Part(NamedTuple):
    """The time on the path of one line's steps of one name. `resource` is an engine's name, or `HOST`."""

    resource: str
    name: str
    site: Site
    ns: int


class _Sums(NamedTuple):
    # By a site's key and a name.
    ns: dict[object, int]
    examples: dict[object, Item]
    queued: int


# The cause's link and a task or host step; or, once folded, None and the sums of the chain up to there.
Link: TypeAlias = list[Any]


@dataclass(slots=True)
class _Engine:
    """Its newest link. With several units that need not be the one which made room, so recent ones are kept."""

    link: Link
    has_several_units: bool
    by_end: dict[int, Link] = field(default_factory=dict)


@dataclass(slots=True)
class _Lane:
    """A stream's newest link, and when that ended."""

    link: Link
    engines: list[_Engine]
    end: int = -1


class CriticalPath:
    def __init__(self) -> None:
        self._origin: Link = [None, _Sums({}, {}, 0)]
        self._lanes: dict[Stream, _Lane] = {}
        self._engines: dict[int, list[_Engine]] = {}
        # The host's chain from each of these times on. A task hangs on the one in force at its issue.
        self._host_times = [0]
        self._host_links = [self._origin]

    def add(self, items: Iterable[Item]) -> None:
        lanes, host_times, host_links = self._lanes, self._host_times, self._host_links
        for item in items:
            if type(item) is not Task:
                self._add_host_step(item)  # type: ignore[arg-type]
                continue
            lane = lanes.get(item.stream) or self._lane(item.stream)
            engine, start = lane.engines[item.op.engine], item.start
            if start == item.submitted:
                if item.issued >= host_times[-1]:
                    cause = host_links[-1]
                else:
                    cause = host_links[bisect_right(host_times, item.issued) - 1]
            elif start == lane.end:
                cause = lane.link
            elif item.awaited is not None:
                cause = self._lane(item.awaited.stream).link
            else:
                cause = engine.by_end.get(start, engine.link)
            lane.end = item.end
            lane.link = engine.link = [cause, item]
            if engine.has_several_units:
                engine.by_end[item.end] = lane.link

    def _lane(self, stream: Stream) -> _Lane:
        if stream not in self._lanes:
            engines = [_Engine(self._origin, len(units) > 1) for units in stream.device.engines]
            self._lanes[stream] = _Lane(self._origin, self._engines.setdefault(stream.device.index, engines))
        return self._lanes[stream]

    def _add_host_step(self, step: HostStep) -> None:
        kind, start, end, awaited = step.kind, step.start, step.end, step.awaited
        if awaited is not None:
            lane = self._lanes.get(awaited.stream)
            if lane is None or not start < lane.end <= end:
                return
            # While one trio task awaits, others may keep the host busy for longer. A poll ends a little late.
            if kind == "await" and end - lane.end > awaited.stream.device.profile.timing.query:
                return
            self._host_links.append(lane.link)
        elif kind == "work":
            self._host_links.append([self._host_links[-1], step])
        else:
            return
        self._host_times.append(end)

    def compact(self, streams: Sequence[Stream]) -> None:
        """Keep only the links that the streams' unfinished tasks can hang on, and fold the newest."""
        times, links = self._host_times, self._host_links
        unfinished = [
            tasks for stream in streams for tasks in (stream.pending, stream.queue.stalled) if tasks
        ]
        oldest = bisect_right(times, min((tasks[0].issued for tasks in unfinished), default=times[-1])) - 1
        del times[:oldest], links[:oldest]
        if len(times) > _MOST_HOST_LINKS:  # One long task has outlasted very many waits for others.
            needed = {bisect_right(times, task.issued) - 1 for tasks in unfinished for task in tasks}
            kept = sorted(needed | {len(times) - 1})
            times[:], links[:] = [times[index] for index in kept], [links[index] for index in kept]
        starts = {stream.pending[0].start for stream in streams if stream.pending}
        for engine in (engine for engines in self._engines.values() for engine in engines):
            engine.by_end = {end: engine.by_end[end] for end in starts if end in engine.by_end}
        for link in (*(lane.link for lane in self._lanes.values()), links[-1]):
            _fold(link)

    def items(self) -> Iterator[Item]:
        """The tasks and host steps on the path, newest first, back to the last fold."""
        return (link[1] for link in _chain(self._host_links[-1]) if link[0] is not None)

    def parts(self) -> tuple[list[Part], int]:
        """What is on the path, and its time in the task queue. The rest of the run's time is the host's."""
        sums = _fold(self._host_links[-1])
        parts = []
        for key, item in sums.examples.items():
            if isinstance(item, HostStep):
                parts.append(Part(HOST, item.name, item.site, sums.ns[key]))
            elif item.op.engine != NO_ENGINE:
                parts.append(Part(ENGINE_NAMES[item.op.engine], item.op.name, item.site, sums.ns[key]))
        return parts, sums.queued


def _chain(link: Link | None) -> list[Link]:
    found = []
    while link is not None:
        found.append(link)
        link = link[0]
    return found


def _fold(last: Link) -> _Sums:
    """Replace a link by the sums of its chain."""
    *chain, (_, sums) = _chain(last)
    while chain:
        ns, examples, queued = dict(sums.ns), dict(sums.examples), sums.queued
        stretch = chain[-_FOLD_EVERY:]
        del chain[-_FOLD_EVERY:]
        for _, item in stretch:
            site, start = item.site, item.start
            if type(item) is Task:
                key = site.key, item.op.name
                if start == item.submitted:
                    queued += start - item.issued
            else:
                key = site.key, item.name
            try:
                ns[key] += item.end - start
            except KeyError:
                ns[key], examples[key] = item.end - start, item
        sums = _Sums(ns, examples, queued)
        stretch[0][:] = None, sums
    return sums  # type: ignore[no-any-return]
