"""Whether a run's outcome could depend on when its freed blocks became available again.

A block that another stream still uses is freed late. For each allocation that is made meanwhile, exploration
can choose whether the block is available yet, so even a correct prefetcher has more schedules than can be run.
But those choices only move later allocations to other addresses. A program can notice that in four ways:

- it asks for an address or for the allocator's statistics;
- it runs out of memory;
- it reads bytes that it never wrote;
- it races with an access to the earlier contents of a block.

If a run did none of these, the search skips those choices. When in doubt, this module says that it did one.
"""

from __future__ import annotations

from typing import cast

from npurt import HOST, Allocation, Host, Instrument, Mapping, Region, Runtime, Span, Stream, Task
from npusim.exploring.dependence import spans_of

# No request makes the allocator reserve more than this on top of its own size.
_ROUNDING = 22 << 20
# Requests up to this size share segments of 2 MiB. That leaves room for a platform's padding.
_SMALL_REQUEST = 1 << 19
# The most that one of them keeps reserved: in an expandable segment it may lie across two pages.
_SMALL_HOLD = 4 << 20


class PlacementWatch(Instrument):
    """Watches one run, from its first choice of this kind. What was allocated before that cannot move."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._noticed = False
        self._program_has_ended = False
        heaps = runtime.memory.heaps
        mappings = [mapping for heap in heaps.values() for mapping in heap.space.mappings.values()]
        self._allocated_before = {allocation for mapping in mappings for allocation in mapping.live.values()}
        self._written: dict[Allocation, list[Region]] = {}
        self._pools_checked: set[tuple[Allocation, Stream]] = set()
        self._reserved_before = {index: heap.used for index, heap in heaps.items()}
        # For each device: the most bytes that could be reserved if no block were ever used again, and the
        # largest request or segment so far.
        self._demand = dict(self._reserved_before)
        self._largest = {
            index: max((mapping.size for mapping in heap.space.mappings.values()), default=0)
            for index, heap in heaps.items()
        }
        # For each device, the most that any request could have needed once the cache was emptied.
        self._need: dict[int, int] = {}
        runtime.instruments.add(self)
        self._check_pinned_segments()

    @property
    def matters(self) -> bool:
        """Whether the program could have noticed other addresses."""
        return self._noticed or any(map(self._could_run_out, self._runtime.devices))

    def _could_run_out(self, device: int) -> bool:
        """An allocator that lacks room waits for its freed blocks, empties its cache, and tries again."""
        memory = self._runtime.memory
        heap = memory.heap(device)
        allocator = memory.allocator(device)
        limit = min(heap.capacity, allocator.limit)
        # Twice the demand, since the allocation that was under way at the start is not part of it.
        if 2 * self._demand.get(device, 0) + heap.used <= limit:
            return False
        if allocator.config.reject_over_limit or allocator.stats.retries:
            return True
        return 2 * self._need.get(device, 0) + heap.used > limit

    def placement_observed(self) -> None:
        if not self._program_has_ended:
            self._noticed = True

    def close(self) -> None:
        """The program has ended. Whoever asks for an address now, as pickling its result does, is not the program."""
        self._program_has_ended = True

    def host_accessed(self, span: Span, write: bool) -> None:
        self._note_access(span, write)

    def _note_access(self, span: Span, write: bool) -> None:
        """Record which bytes of an allocation have been written, and notice a read of any others."""
        allocation, region = span
        if allocation in self._allocated_before or region.start == region.end:
            return
        written = self._written.setdefault(allocation, [])
        if any(_contains(old, region) for old in written):
            return
        if not write:
            self._noticed = True
        elif region.is_dense:
            _add_merged(written, region)
        else:
            written.append(region)

    def before_issue(self, task: Task) -> None:
        if self._noticed:
            return
        for spans, write in zip(spans_of(task), (False, True), strict=True):
            for span in spans:
                self._note_access(span, write)
                self._check_pool(span.allocation, task.stream)

    def _check_pool(self, allocation: Allocation, stream: Stream) -> None:
        """Check every segment in which the allocation could have been placed."""
        if allocation.device == HOST or allocation.block is None or allocation in self._allocated_before:
            return
        if (allocation, stream) in self._pools_checked:
            return
        self._pools_checked.add((allocation, stream))
        pool_stream = allocation.block.segment.pool.stream
        for segment in self._runtime.memory.allocator(allocation.device).segments.held:
            if segment.pool.stream == pool_stream:
                self._check_segment(cast(Mapping, segment.extent), stream)

    def _check_segment(self, mapping: Mapping, actor: Stream | Host) -> None:
        """Notice a segment with an earlier access that a new one by `actor` would not be ordered after."""
        if self._runtime.checker.has_unordered_past(mapping, actor):
            self._noticed = True

    def _check_pinned_segments(self) -> None:
        for mapping in self._runtime.memory.heap(HOST).space.mappings.values():
            self._check_segment(mapping, self._runtime.host)

    def before_allocation(self, device: int, nbytes: int) -> None:
        if device == HOST:
            self._check_pinned_segments()
        else:
            self._demand[device] = self._demand.get(device, 0) + nbytes + _ROUNDING
            self._largest[device] = max(self._largest.get(device, 0), nbytes)
            self._need[device] = max(self._need.get(device, 0), self._most_held(device, nbytes))

    def _most_held(self, device: int, request: int) -> int:
        """What an emptied cache could hold with this request: at worst, a whole segment for each live tensor."""
        sizes = [request]
        for mapping in self._runtime.memory.heap(device).space.mappings.values():
            sizes += (each.nbytes for each in mapping.live.values() if each not in self._allocated_before)
        largest_segment = self._largest[device] + _ROUNDING
        new = sum(_SMALL_HOLD if size <= _SMALL_REQUEST else max(size, largest_segment) for size in sizes)
        return self._reserved_before.get(device, 0) + new


def _add_merged(regions: list[Region], new: Region) -> None:
    """Add a dense region to a list, as one with the dense regions that it overlaps or adjoins."""
    touching = [old for old in regions if old.is_dense and old.start <= new.end and new.start <= old.end]
    for old in touching:
        regions.remove(old)
    start = min(each.start for each in (new, *touching))
    end = max(each.end for each in (new, *touching))
    regions.append(Region(start, end))


def _contains(outer: Region, inner: Region) -> bool:
    return outer == inner or (outer.is_dense and outer.start <= inner.start and inner.end <= outer.end)
