"""Searching many accesses whose bounds all overlap, such as those of indexed operators or of a growing prefix.

Addresses cannot tell those apart. So they are grouped by age in a binary tree, and each node has the union of
its accesses' bytes. A search passes over a node that it does not meet, or that is all ordered before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from npurt.core.tasks import Task
from npurt.memory import regions
from npurt.memory.regions import Region
from npurt.reporting.sites import Site

_LEAF_SIZE = 16


class Entry(NamedTuple):
    """An access by a task. `allocated_at` is the line that allocated the memory which it touched."""

    region: Region
    task: Task
    allocated_at: Site


class _Node:
    """Has either `entries` or two `children`, oldest first. Those never change."""

    def __init__(self, entries: Sequence[Entry] = (), children: Sequence[_Node] = ()) -> None:
        self.entries = entries
        self.children = children
        self.size: int = len(entries) + sum(child.size for child in children)
        self.last: int = entries[-1].task.id if entries else children[-1].last
        self._union: Region | None = None

    def union(self) -> Region | None:
        """None until the indices of all its accesses are known."""
        if self._union is None:
            parts = [None if regions.is_unsettled(entry.region) else entry.region for entry in self.entries]
            parts += [child.union() for child in self.children]
            if None not in parts:
                self._union = regions.cover([part for part in parts if part is not None])
        return self._union

    def conflicts(self, region: Region, ordered_through: int) -> Iterator[Entry]:
        if self.last <= ordered_through:
            return
        union = self.union()
        if union is not None and not regions.overlaps(region, union):
            return
        yield from _conflicts_among(self.entries, region, ordered_through)
        for child in reversed(self.children):
            yield from child.conflicts(region, ordered_through)


class Search(NamedTuple):
    """The accesses that a region conflicted with when the search was made, newest first.

    Nothing is looked at until `found` is, so it uses whatever is known of indices by then.
    """

    region: Region
    ordered_through: int
    nodes: Sequence[_Node]
    newest: Sequence[Entry]

    def found(self) -> Iterator[Entry]:
        yield from _conflicts_among(self.newest, self.region, self.ordered_through)
        for node in reversed(self.nodes):
            yield from node.conflicts(self.region, self.ordered_through)


class AccessTree:
    """One stream's accesses, which must be added in order of issue."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.size = 0
        # Full trees of falling size, and the entries that have yet to fill a leaf.
        self._nodes: list[_Node] = []
        self._newest: list[Entry] = []
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        self.size += 1
        self._newest.append(entry)
        if len(self._newest) == _LEAF_SIZE:
            node = _Node(entries=self._newest)
            self._newest = []
            while self._nodes and self._nodes[-1].size == node.size:
                node = _Node(children=(self._nodes.pop(), node))
            self._nodes.append(node)

    def search(self, region: Region, ordered_through: int) -> Search:
        return Search(region, ordered_through, tuple(self._nodes), tuple(self._newest))


def _conflicts_among(entries: Sequence[Entry], region: Region, ordered_through: int) -> Iterator[Entry]:
    for entry in reversed(entries):
        if entry.task.id > ordered_through and regions.overlaps(region, entry.region):
            yield entry
