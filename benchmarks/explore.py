"""Schedules a second for programs of 50 tasks, on one core and on two."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

from harness import Row, best_seconds, show

import npusim


def copies() -> list[float]:
    """Four streams copy within buffers of their own, and then all go through one more with no wait."""
    streams = [npusim.Stream() for _ in range(4)]
    own = [npusim.full((16,), float(value), device="npu") for value in range(4)]
    spare = [npusim.empty(16, device="npu") for _ in range(4)]
    shared = npusim.zeros(16, device="npu")
    npusim.synchronize()
    for stream, source, target in zip(streams, own, spare, strict=True):
        with npusim.stream(stream):
            for _ in range(9):
                target.copy_(source)
            shared.copy_(target)
            source.copy_(shared)
    npusim.synchronize()
    return own[0].tolist()


def pipeline() -> list[float]:
    """Twelve batches go through two buffers, and nothing keeps an upload from overwriting one in use."""
    compute, loader = npusim.current_stream(), npusim.Stream()
    host = npusim.arange(12 * 16, dtype=npusim.float32).view(12, 16).pin_memory()
    buffers = [npusim.empty(16, device="npu") for _ in range(2)]
    total = npusim.zeros(16, device="npu")
    for step in range(12):
        with npusim.stream(loader):
            buffers[step % 2].copy_(host[step], non_blocking=True)
        compute.wait_stream(loader)
        total += buffers[step % 2]
    return total.tolist()


def seconds_per_schedule(program: Callable[[], object], **options: object) -> float:
    """The whole search, with the start of its processes and the shrinking of its witnesses."""
    start = time.perf_counter()
    result = npusim.explore(program, **options)
    seconds = time.perf_counter() - start
    assert result.tasks >= 50 * result.schedules and result.witnesses
    return seconds / result.schedules


def run_plainly(program: Callable[[], object], times: int) -> None:
    for _ in range(times):
        with npusim.Simulation(on_finding="ignore"):
            program()


def measure() -> Iterator[Row]:
    for program in (copies, pipeline):
        (alone,) = best_seconds(lambda program=program: run_plainly(program, 100), rounds=5)
        for strategy in ("exhaustive", "pct"):
            ours = min(seconds_per_schedule(program, strategy=strategy, schedules=500) for _ in range(3))
            case = f"a schedule of {program.__name__}, {strategy}"
            yield Row(case, ours * 1e3, "a run with no exploration", alone * 10, "ms")
    one, two = (seconds_per_schedule(copies, strategy="pct", schedules=10_000, jobs=jobs) for jobs in (1, 2))
    yield Row("a schedule of copies, jobs=2", two * 1e3, "jobs=1", one * 1e3, "ms", 1 / 1.7)
    # What a second core gives on this machine with no coordination at all.
    with ProcessPoolExecutor(2) as pool:
        one, two = best_seconds(
            *(lambda n=n: list(pool.map(run_plainly, [copies] * n, [1000 // n] * n)) for n in (1, 2)),
            rounds=3,
        )
    yield Row("a run with no exploration, 2 processes", two, "1 process", one, "ms")


if __name__ == "__main__":
    show(measure())
