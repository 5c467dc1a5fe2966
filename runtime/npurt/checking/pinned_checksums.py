"""Catches writes to an in-flight pinned source that got past every hook, by the change in its bytes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xxhash

from npurt.core.commands import Command
from npurt.core.tasks import Task
from npurt.memory import regions
from npurt.memory.regions import Region
from npurt.memory.spaces import Allocation
from npurt.reporting import sites
from npurt.reporting.findings import AllocationMention, Finding, Findings, Mention


@dataclass
class _Watch:
    """A region's checksum, and the tasks that have yet to read it."""

    digest: int
    readers: set[Task]


class PinnedChecksums:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.watched: dict[Allocation, dict[Region, _Watch]] = {}
        # How many arrays over each allocation the program holds, through which it could write unseen.
        self.exposures: dict[Allocation, int] = {}

    def expose(self, allocation: Allocation) -> None:
        self.exposures[allocation] = self.exposures.get(allocation, 0) + 1
        for history in allocation.checker_state.reads.values():
            for entry in history:
                if not entry.task.done:
                    self.watch(allocation, entry.region, entry.task)

    def conceal(self, allocation: Allocation) -> None:
        self.exposures[allocation] -= 1
        if not self.exposures[allocation]:
            del self.exposures[allocation]

    def note_issue(self, task: Task, command: Command) -> None:
        for allocation, region in command.reads:
            if allocation in self.exposures:
                self.watch(allocation, region, task)

    def watch(self, allocation: Allocation, region: Region, reader: Task) -> None:
        if isinstance(region.pattern, tuple) and region.start < region.end:
            watches = self.watched.setdefault(allocation, {})
            if region not in watches:
                watches[region] = _Watch(_digest(allocation, region), set())
            watches[region].readers.add(reader)

    def stop_watching(self, allocation: Allocation, written: Region) -> None:
        """The host is about to write these bytes in a way that the checker sees."""
        for region in self._overlapping(allocation, written):
            self._drop(allocation, region)

    def before_run(self, task: Task, command: Command) -> None:
        """Compare the watched bytes that a task is about to read or write."""
        for allocation, written in command.writes:
            for region in self._overlapping(allocation, written):
                self._compare(allocation, region)
        for allocation, region in command.reads:
            watch = self.watched.get(allocation, {}).get(region)
            if watch is not None and task in watch.readers:
                self._compare(allocation, region)
                watch.readers.remove(task)
                if not watch.readers:
                    self._drop(allocation, region)

    def after_run(self, command: Command) -> None:
        """Accept what a task wrote."""
        for allocation, written in command.writes:
            for region in self._overlapping(allocation, written):
                self.watched[allocation][region].digest = _digest(allocation, region)

    def _overlapping(self, allocation: Allocation, other: Region) -> list[Region]:
        return [region for region in self.watched.get(allocation, ()) if regions.overlaps(region, other)]

    def _drop(self, allocation: Allocation, region: Region) -> None:
        del self.watched[allocation][region]
        if not self.watched[allocation]:
            del self.watched[allocation]

    def _compare(self, allocation: Allocation, region: Region) -> None:
        watch = self.watched[allocation][region]
        digest = _digest(allocation, region)
        if digest != watch.digest:
            watch.digest = digest
            reader = min(watch.readers, key=lambda task: task.id)
            key = "host-write-in-flight", sites.place(reader.site)
            self._findings.add(key, lambda: _describe(allocation, region, reader))


def _digest(allocation: Allocation, region: Region) -> int:
    start, end, grid = region
    data = allocation.bytes()[start - allocation.address : end - allocation.address]
    if isinstance(grid, tuple) and grid:
        strides, shape = zip(*reversed(grid), strict=True)
        data = np.lib.stride_tricks.as_strided(data, shape, strides).copy()
    return xxhash.xxh3_64_intdigest(data.data)


def _describe(allocation: Allocation, region: Region, reader: Task) -> Finding:
    low = region.start - allocation.address
    high = region.end - allocation.address
    return Finding(
        "host-write-in-flight",
        "error",
        f"the host changed some of bytes {low} to {high} of a pinned buffer, through a plain array or buffer, "
        f"while {reader.stream} had still to read them ({reader.op.name})",
        f"call synchronize() on {reader.stream}, or on an event recorded there after the read, before the host writes",
        [
            Mention.of(reader.site, f"read, by {reader.stream}"),
            AllocationMention.of(allocation.site, "allocated"),
        ],
        streams=(str(reader.stream), "the host"),
        bytes=(low, high),
        tasks=(reader.id,),
    )
