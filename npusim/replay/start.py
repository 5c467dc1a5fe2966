"""The state at a recording's first event, found by undoing its events on the final snapshot."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from npurt.allocator.config import SMALL_REQUEST, SMALL_SEGMENT
from npusim.replay.loading import Event, SegmentRecord


@dataclass
class OldBlock:
    """A block that was allocated before the first event."""

    address: int
    requested: int
    stream: int
    size: int = 0  # known only if the block lasts until the final snapshot
    freed_at: int = -1  # the index of the event at which it became reusable


def old_blocks(final: list[SegmentRecord], events: list[Event]) -> list[OldBlock]:
    """The blocks that are freed, or left at the end, without having been allocated. In address order."""
    allocated: set[int] = set()
    found: dict[int, OldBlock] = {}
    for index, (action, address, size, stream, _) in enumerate(events):
        if action == "alloc":
            allocated.add(address)
        elif action.startswith("free") and address not in allocated:
            found.setdefault(address, OldBlock(address, size, stream)).freed_at = index
    for segment in final:
        for address, requested, size, _ in segment.active:
            if address not in allocated:
                found[address] = OldBlock(address, requested, segment.stream, size)
    return [found[address] for address in sorted(found) if found[address].requested]


def old_segments(final: list[SegmentRecord], events: list[Event]) -> list[SegmentRecord]:
    """The segments and mapped stretches, without their blocks. In address order."""
    fixed = {segment.address: segment._replace(active=()) for segment in final if not segment.expandable}
    mapped = [segment._replace(active=()) for segment in final if segment.expandable]
    has_unmaps = any(event.action == "segment_unmap" for event in events)
    pools = _PoolGuesser(final, events) if has_unmaps else None
    for action, address, size, stream, _ in reversed(events):
        if action == "segment_alloc":
            fixed.pop(address, None)
        elif action == "segment_free" and size:
            fixed[address] = SegmentRecord(address, size, stream, size == SMALL_SEGMENT, False)
        elif action == "segment_map":
            mapped = _without(mapped, address, address + size)
        elif action == "segment_unmap" and pools and size:
            stretch = SegmentRecord(address, size, stream, pools.is_small(address, size, stream), True)
            mapped = [*_without(mapped, address, address + size), stretch]
    return sorted([*fixed.values(), *mapped])


def _without(stretches: list[SegmentRecord], start: int, stop: int) -> list[SegmentRecord]:
    rest = []
    for stretch in stretches:
        end = stretch.address + stretch.size
        if end <= start or stop <= stretch.address:
            rest.append(stretch)
            continue
        if stretch.address < start:
            rest.append(stretch._replace(size=start - stretch.address))
        if stop < end:
            rest.append(stretch._replace(address=stop, size=end - stop))
    return rest


class _KnownAddress(NamedTuple):
    address: int
    small: bool  # whether it belongs to a small pool


class _PoolGuesser:
    """Tells the pool of an unmapped stretch, which its event omits, from the nearest known address."""

    def __init__(self, final: list[SegmentRecord], events: list[Event]) -> None:
        known = defaultdict(set)
        for segment in final:
            known[segment.stream].add(_KnownAddress(segment.address, segment.small))
        for action, address, size, stream, _ in events:
            # Padding decides the pool of a request just under the boundary, so those tell nothing.
            if action in ("alloc", "free_completed") and not SMALL_REQUEST - 512 < size <= SMALL_REQUEST:
                known[stream].add(_KnownAddress(address, size <= SMALL_REQUEST))
        self._known = {stream: sorted(addresses) for stream, addresses in known.items()}

    def is_small(self, address: int, size: int, stream: int) -> bool:
        if size % (10 * SMALL_SEGMENT):
            return True  # not whole pages of the large pool
        known = self._known.get(stream, [])
        index = bisect_left(known, (address, False))
        near = known[max(index - 1, 0) : index + 1]
        if not near:
            return False
        return min(near, key=lambda each: abs(each.address - address)).small


class FirstUses:
    """When each address was first handed out. It shows where an old block really ended.

    Events give requested sizes, but a large block may also hold an unsplit remainder of up to 1 MiB.
    An allocation that close behind it, while it is still there, starts at its true end.
    """

    def __init__(self, events: list[Event]) -> None:
        self._first: dict[int, int] = {}
        for index, event in enumerate(events):
            if event.action == "alloc":
                self._first.setdefault(event.address, index)
        self._addresses = sorted(self._first)

    def true_size(self, block: OldBlock, rounded: int) -> int:
        end = block.address + rounded
        start = bisect_left(self._addresses, end)
        stop = bisect_right(self._addresses, end + SMALL_REQUEST)
        behind = (address for address in self._addresses[start:stop] if self._first[address] < block.freed_at)
        return next(behind, end) - block.address
