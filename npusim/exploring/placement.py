"""Whether a run could have told when its blocks came free.

Every allocation beside a deferred free is a choice, so a correct prefetcher would have more schedules than
can be run. But those choices only move later allocations to other addresses. A program notices that only by
asking for addresses or statistics, by running out of memory, by reading bytes that it never wrote, or by
racing with a block's earlier life. This watches for each of those, and errs towards seeing one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, cast

from npurt import HOST, Allocation, Host, Instrument, Mapping, Region, Runtime, Span, Stream, Task
from npusim.exploring.dependence import spans_of

# No request makes the allocator reserve more than this on top of its own size.
_ROUNDING = 22 << 20


class PlacementWatch(Instrument):
    """Starts at a run's first choice of this kind. What was allocated before that cannot move."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._noticed = False
        heaps = runtime.memory.heaps
        mappings = [mapping for heap in heaps.values() for mapping in heap.space.mappings.values()]
        self._fixed = {allocation for mapping in mappings for allocation in mapping.live.values()}
        self._written: dict[Allocation, list[Region]] = {}
        self._cleared: set[tuple[Allocation, Stream]] = set()
        self._demand = {index: heap.used for index, heap in heaps.items()}
        self._patched: list[tuple[type, object]] = []
        runtime.instruments.add(self)
        self.before_allocation(HOST, 0)
        if torch := sys.modules.get("torch"):
            for owner in (torch.Tensor, torch.UntypedStorage):
                self._patched.append((owner, vars(owner).get("data_ptr")))
                owner.data_ptr = self._watching(owner.data_ptr)

    @property
    def matters(self) -> bool:
        return self._noticed or any(map(self._is_tight, self._runtime.devices))

    def _is_tight(self, device: int) -> bool:
        heap = self._runtime.memory.heap(device)
        limit = min(heap.capacity, self._runtime.memory.allocator(device).limit)
        # Twice the demand, since the allocation that was under way at the start is not part of it.
        return 2 * self._demand.get(device, 0) + heap.used > limit

    def placement_observed(self) -> None:
        self._noticed = True

    def close(self) -> None:
        while self._patched:
            owner, original = self._patched.pop()
            if original is None:
                del owner.data_ptr  # type: ignore[attr-defined]
            else:
                owner.data_ptr = original  # type: ignore[attr-defined]

    def host_accessed(self, span: Span, write: bool) -> None:
        self._note(span, write)

    def _note(self, span: Span, write: bool) -> None:
        """Follow which bytes of an allocation have been written in its life."""
        allocation, region = span
        if allocation in self._fixed or region.start == region.end:
            return
        written = self._written.setdefault(allocation, [])
        if any(_contains(old, region) for old in written):
            return
        if not write:
            self._noticed = True
        elif not region.is_dense:
            written.append(region)
        else:
            joined = [
                old for old in written if old.is_dense and old.start <= region.end and region.start <= old.end
            ]
            written[:] = (old for old in written if old not in joined)
            joined.append(region)
            written.append(Region(min(each.start for each in joined), max(each.end for each in joined)))

    def before_issue(self, task: Task) -> None:
        if self._noticed:
            return
        for spans, write in zip(spans_of(task), (False, True), strict=True):
            for span in spans:
                self._note(span, write)
                self._look_at_pool(span.allocation, task.stream)

    def _look_at_pool(self, allocation: Allocation, stream: Stream) -> None:
        """Whether any segment that the allocation could have been put in has a past that the stream could race with."""
        if allocation.device == HOST or allocation.block is None or allocation in self._fixed:
            return
        if (allocation, stream) in self._cleared:
            return
        self._cleared.add((allocation, stream))
        pool_stream = allocation.block.segment.pool.stream
        for segment in self._runtime.memory.allocator(allocation.device).segments.held:
            if segment.pool.stream == pool_stream:
                self._look_at_past(cast(Mapping, segment.extent), stream)

    def _look_at_past(self, mapping: Mapping, actor: Stream | Host) -> None:
        self._noticed |= self._runtime.checker.has_unordered_past(mapping, actor)

    def before_allocation(self, device: int, nbytes: int) -> None:
        if device == HOST:
            for mapping in self._runtime.memory.heap(HOST).space.mappings.values():
                self._look_at_past(mapping, self._runtime.host)
        else:
            self._demand[device] = self._demand.get(device, 0) + nbytes + _ROUNDING

    def _watching(self, data_ptr: Callable[[Any], int]) -> Callable[[Any], int]:
        def watched(holder: Any) -> int:
            self._noticed |= not sys._getframe(1).f_globals.get("__name__", "").startswith("npusim.")
            return data_ptr(holder)

        return watched


def _contains(outer: Region, inner: Region) -> bool:
    return outer == inner or (outer.is_dense and outer.start <= inner.start and inner.end <= outer.end)
