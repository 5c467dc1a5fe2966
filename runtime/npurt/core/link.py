"""The link between the host and one device, where uploads and downloads together can exceed what it carries."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npurt.core.commands import Op
    from npurt.profiles.schema import Timing


class Link:
    """Each transfer books the time that its bytes take at `duplex_bandwidth`, after those booked before.

    One direction alone never fills the link. When both do, transfers stretch to the end of their booking,
    but no further than an even sharing would take them, so a small one is not held up behind a large one.
    """

    def __init__(self, timing: Timing) -> None:
        self._rate = timing.duplex_bandwidth
        self._demand = timing.upload_bandwidth + timing.download_bandwidth
        self._booked_until = 0

    @classmethod
    def if_limited(cls, timing: Timing) -> Link | None:
        demand = timing.upload_bandwidth + timing.download_bandwidth
        return cls(timing) if 0 < timing.duplex_bandwidth < demand else None

    def end_of(self, op: Op, start: int) -> int:
        """When an upload or a download ends."""
        latest = start + op.duration_ns * self._demand // self._rate
        booked = max(self._booked_until, start) + op.nbytes * 10**9 // self._rate
        self._booked_until = min(booked, max(latest, self._booked_until))
        return min(max(booked, start + op.duration_ns), latest)
