"""What reports cost: adding up records as they come, and writing a run of 100,000 tasks."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter

from harness import Row, best_seconds, show

import npusim
from npurt.core.trace import Item
from npusim.report import Observed, write_html, write_trace

TASKS = 100_000


def _copies(nbytes: int, streams: int, synchronize_every: int) -> None:
    host = npusim.empty(nbytes, dtype=npusim.uint8, pin_memory=True)
    for _ in range(streams):
        with npusim.stream(npusim.Stream()):
            device = npusim.empty_like(host, device="npu")
            for step in range(1, TASKS // streams + 1):
                device.copy_(host, non_blocking=True)
                if step % synchronize_every == 0:
                    npusim.synchronize()


def _pipeline() -> None:
    host = npusim.empty(1 << 18, pin_memory=True)
    device, loader, main = npusim.empty_like(host, device="npu"), npusim.Stream(), npusim.current_stream()
    for step in range(TASKS // 6):
        loader.wait_stream(main)
        with npusim.stream(loader):
            device.copy_(host, non_blocking=True)
        main.wait_stream(loader)
        device.mul_(2)
        if step % 10 == 0:
            main.synchronize()


def _seconds(program: Callable[[], None]) -> tuple[float, float]:
    """The time that a run spends in its observer, and the rest."""
    observing = 0.0

    class TimedObserver(Observed):
        def traced(self, items: Sequence[Item]) -> None:
            nonlocal observing
            start = perf_counter()
            super().traced(items)
            observing += perf_counter() - start

    with npusim.Simulation(data=False) as simulation:
        TimedObserver(simulation)
        start = perf_counter()
        program()
    return observing, perf_counter() - start - observing


def measure() -> Iterator[Row]:
    programs = {
        "a pipeline with waits": _pipeline,
        "small copies": partial(_copies, 64, 4, synchronize_every=500),
        "small copies that fill the queue": partial(_copies, 64, 4, synchronize_every=TASKS),
    }
    for name, program in programs.items():
        ours, theirs = (1e6 * seconds / TASKS for seconds in min(_seconds(program) for _ in range(3)))
        yield Row(f"summing up {name}, a task", ours, "simulating it", theirs, "µs")
    with npusim.Simulation(data=False, keep_trace=True) as simulation:
        runs = [Observed(simulation)]
        _pipeline()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out")
        records = [record._asdict() for record in simulation.trace]
        page, trace, plain = best_seconds(
            partial(write_html, path, runs, "pipeline"),
            partial(write_trace, path, runs),
            lambda: path.write_text(json.dumps(records)),
            rounds=2,
        )
    yield Row("--html of 100,000 tasks", page, "json.dumps of the records", plain, "s")
    yield Row("--trace of 100,000 tasks", trace, "json.dumps of the records", plain, "s")


if __name__ == "__main__":
    show(measure())
