"""The counters behind `memory_stats`, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class Stat:
    """A level, its peak, and the sum of its rises. It may be one of the two parts of a `Total`."""

    __slots__ = ("base", "current", "peak", "rises", "total")

    def __init__(self) -> None:
        self.current = 0
        self.peak = 0
        self.rises = 0
        self.base = 0  # the level when the sums were last reset
        self.total: Total | None = None

    def add(self, amount: int) -> None:
        """Change the level. A fall affects nothing else, so it may also be subtracted from `current`."""
        self.current += amount
        if amount <= 0:
            return
        self.rises += amount
        if self.current > self.peak:
            self.peak = self.current
        total = self.total
        if total is not None:
            level = total.small.current + total.large.current
            if level > total.peak:
                total.peak = level

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_totals(self) -> None:
        self.rises = 0
        self.base = self.current

    def report(self) -> dict[str, int]:
        freed = self.base + self.rises - self.current
        return {"current": self.current, "peak": self.peak, "allocated": self.rises, "freed": freed}


class Total:
    """One stat over both size classes. Only the peak is stored, since the parts may peak at different times."""

    __slots__ = ("large", "peak", "small")

    def __init__(self, small: Stat, large: Stat) -> None:
        self.small = small
        self.large = large
        self.peak = 0
        small.total = large.total = self

    @property
    def current(self) -> int:
        return self.small.current + self.large.current

    def reset_peak(self) -> None:
        self.small.reset_peak()
        self.large.reset_peak()
        self.peak = self.current

    def reset_totals(self) -> None:
        self.small.reset_totals()
        self.large.reset_totals()

    def report(self) -> dict[str, dict[str, int]]:
        small = self.small.report()
        large = self.large.report()
        both = {key: small[key] + large[key] for key in small}
        both["peak"] = self.peak
        return {"all": both, "small_pool": small, "large_pool": large}


class PoolStats:
    """The stats of the small pools, or of the large pools.

    A block is *allocated* until the program frees it, and *active* until it can be reused, which is later if
    it waits for events. The *inactive splits* are the free blocks that are only part of their segment;
    `splits` and `split_bytes` are the net changes in those.
    """

    def __init__(self) -> None:
        self.allocation = Stat()
        self.allocated_bytes = Stat()
        self.active = Stat()
        self.active_bytes = Stat()
        self.requested_bytes = Stat()
        self.segment = Stat()
        self.reserved_bytes = Stat()
        self.inactive_split = Stat()
        self.inactive_split_bytes = Stat()

    @property
    def waiting(self) -> int:
        """How many freed blocks still wait for events."""
        return self.active.current - self.allocation.current

    @property
    def waiting_bytes(self) -> int:
        return self.active_bytes.current - self.allocated_bytes.current

    def activate(self, size: int, requested: int, splits: int, split_bytes: int) -> None:
        """Count a block that is given to the program."""
        self.allocation.add(1)
        self.allocated_bytes.add(size)
        self.active.add(1)
        self.active_bytes.add(size)
        self.requested_bytes.add(requested)
        if splits:
            self.inactive_split.add(splits)
        self.inactive_split_bytes.add(split_bytes)

    def deactivate(self, size: int, requested: int, splits: int, split_bytes: int) -> None:
        """Count a block that returns to its pool."""
        self.allocation.current -= 1
        self.allocated_bytes.current -= size
        self.active.current -= 1
        self.active_bytes.current -= size
        self.requested_bytes.current -= requested
        if splits:
            self.inactive_split.add(splits)
        self.inactive_split_bytes.add(split_bytes)

    def wait(self, blocks: int, size: int) -> None:
        """Count a freed block that starts to wait for events. Negative figures undo that, before `deactivate`."""
        self.allocation.current -= blocks
        self.allocated_bytes.current -= size

    def reserve(self, segments: int, size: int) -> None:
        """Count memory that comes from the device, or with negative figures goes back to it."""
        self.segment.add(segments)
        self.reserved_bytes.add(size)


class Totals:
    """The stats of the small and the large pools together."""

    def __init__(self, small: PoolStats, large: PoolStats) -> None:
        self.allocation = Total(small.allocation, large.allocation)
        self.segment = Total(small.segment, large.segment)
        self.active = Total(small.active, large.active)
        self.inactive_split = Total(small.inactive_split, large.inactive_split)
        self.allocated_bytes = Total(small.allocated_bytes, large.allocated_bytes)
        self.reserved_bytes = Total(small.reserved_bytes, large.reserved_bytes)
        self.active_bytes = Total(small.active_bytes, large.active_bytes)
        self.inactive_split_bytes = Total(small.inactive_split_bytes, large.inactive_split_bytes)
        self.requested_bytes = Total(small.requested_bytes, large.requested_bytes)

    def by_name(self) -> dict[str, Total]:
        return vars(self)


class DeviceStats:
    """All the counters of one device's allocator."""

    def __init__(self) -> None:
        self.small = PoolStats()
        self.large = PoolStats()
        self.both = Totals(self.small, self.large)
        self.oversize_allocations = Stat()
        self.oversize_segments = Stat()
        self._earlier_peaks = (0, 0)
        self._zero_counts()

    @property
    def waiting_bytes(self) -> int:
        return self.small.waiting_bytes + self.large.waiting_bytes

    def _zero_counts(self) -> None:
        self.retries = self.ooms = self.rejections = self.flushes = self.device_allocs = self.device_frees = 0

    def _every_stat(self) -> list[Stat | Total]:
        return [*self.both.by_name().values(), self.oversize_allocations, self.oversize_segments]

    def highest(self) -> tuple[int, int]:
        """The most bytes ever allocated and reserved, whatever peaks have been reset since."""
        allocated, reserved = self._earlier_peaks
        return max(allocated, self.both.allocated_bytes.peak), max(reserved, self.both.reserved_bytes.peak)

    def reset_peaks(self) -> None:
        self._earlier_peaks = self.highest()
        for stat in self._every_stat():
            stat.reset_peak()

    def reset_totals(self) -> None:
        for stat in self._every_stat():
            stat.reset_totals()
        self._zero_counts()

    def report(self) -> dict[str, Any]:
        return {
            "num_alloc_retries": self.retries,
            "num_ooms": self.ooms,
            "num_oom_rejections": self.rejections,
            "num_sync_all_streams": self.flushes,
            "num_device_alloc": self.device_allocs,
            "num_device_free": self.device_frees,
            **{name: total.report() for name, total in self.both.by_name().items()},
            "oversize_allocations": self.oversize_allocations.report(),
            "oversize_segments": self.oversize_segments.report(),
        }


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield `("allocated_bytes.all.peak", value)` and so on."""
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
