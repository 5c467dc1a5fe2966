"""A device and a stopwatch for it.

All times come from events, the host's too. So the same code runs on hardware and under the simulator,
where the wall clock means nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import ceil
from statistics import median
from typing import Any, TypeAlias

from npurt import ConfigError

Work: TypeAlias = Callable[[], object]
# Runs some work once, and says how many nanoseconds it took.
Timer: TypeAlias = Callable[[], float]
MIB = 1 << 20
_GATE_BYTES = 16 * MIB
# A time is the median of its samples. Sampling stops early once they agree this closely.
_FEWEST_SAMPLES, _MOST_SAMPLES, _AGREEMENT = 3, 61, 0.002


class Bench:
    """`library` is torch or npusim, and `module` has its streams and events, as `torch.cuda` does."""

    def __init__(self, library: Any, module: Any, device: str) -> None:
        self.library = library
        self.module = module
        self.device = device
        self._start, self._end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        # It is given no work, so an event recorded on it tells when the host got there.
        self._idle = module.Stream()
        self._gate = self.on_device(_GATE_BYTES), self.on_host(_GATE_BYTES)
        self._gate_ns = 0.0

    def on_device(self, nbytes: int, device: str | None = None) -> Any:
        return self.library.zeros(nbytes // 4, dtype=self.library.float32, device=device or self.device)

    def on_host(self, nbytes: int, pinned: bool = True) -> Any:
        # Zeros, not `empty`, so that the pages exist before anything is timed.
        return self.library.zeros(nbytes // 4, dtype=self.library.float32, pin_memory=pinned)

    def host_timer(self, work: Work) -> Timer:
        """For how long the work holds the host."""
        return partial(self._between_events, work, self._idle)

    def device_timer(self, work: Work) -> Timer:
        """For how long the work takes on the current stream, when all of it is issued before any starts."""
        stream = self.module.current_stream()
        if not self._gate_ns:
            self._gate_ns = typical(lambda: self._between_events(self._hold_stream, stream, gates=1))
        # Twice the time that issuing takes, counting the two events, which cost no more than the work.
        gates = ceil(6 * self._between_events(work, self._idle) / self._gate_ns) + 1
        return partial(self._between_events, work, stream, gates)

    def _hold_stream(self) -> None:
        self._gate[0].copy_(self._gate[1], non_blocking=True)

    def _between_events(self, work: Work, stream: Any, gates: int = 0) -> float:
        self.module.synchronize()
        for _ in range(gates):
            self._hold_stream()
        self._start.record(stream)
        work()
        self._end.record(stream)
        self.module.synchronize()
        return float(self._start.elapsed_time(self._end)) * 1e6


def per_call(timer: Callable[[Work], Timer], *calls: Work, count: int) -> float:
    """The time that one more round of the calls adds. Taking a difference leaves out the timer's own cost."""

    def repeat(times: int) -> Work:
        # One flat loop, since a nested one would add several percent to a launch's cost.
        rounds = calls * times
        return lambda: [call() for call in rounds]

    repeat(1)()  # The first may load a kernel or allocate.
    return max(difference(timer(repeat(2 * count)), timer(repeat(count))) / count, 0.0)


def difference(longer: Timer, shorter: Timer) -> float:
    """The two are sampled in turn, because a host's speed drifts by more than some differences."""
    return typical(lambda: longer() - shorter())


def rate(amount: float, ns: float, name: str) -> int:
    """The amount in a second."""
    if ns <= 0:
        raise ConfigError(f"cannot measure {name}: more work took no longer; is the device in other use?")
    return max(round(amount * 1e9 / ns), 1)


def typical(sample: Timer) -> float:
    samples = [sample() for _ in range(_FEWEST_SAMPLES)]
    if max(samples) - min(samples) > _AGREEMENT * abs(min(samples)):
        samples += (sample() for _ in range(_MOST_SAMPLES - _FEWEST_SAMPLES))
    return median(samples)
