"""The cost of one call of the native tensor API, beside the same call of PyTorch on the CPU."""

import timeit
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import numpy as np
import torch
from harness import Row, best_seconds, show

import npusim

# Statements that both libraries run.
CALLS = (
    "m.empty(1024, device=device)",
    "m.empty((64, 3, 33), dtype=m.float16, device=device)",
    "x[3]",
    "x[3:9]",
    "x[1:, ::2]",
    "x.view(4, -1)",
    "x.t()",
    "y.copy_(x)",
    "x.to(m.float16)",
    "x.fill_(1.0)",
    "x + y",
    "x.mul_(1.0)",
    "x.sum()",
    "x @ y",
)


def operands(library: ModuleType, device: str, side: int) -> dict[str, object]:
    x, y = (library.ones(side, side, device=device) for _ in range(2))
    return {"m": library, "device": device, "x": x, "y": y}


def compare(statement: str, side: int, count: int) -> tuple[float, float]:
    """Microseconds per call, with every task run to completion."""
    with npusim.Simulation():
        ours = timeit.Timer(statement, globals=operands(npusim, "npu", side))
        theirs = timeit.Timer(statement, globals=operands(torch, "cpu", side))
        times = best_seconds(
            lambda: (ours.timeit(count), npusim.synchronize()), partial(theirs.timeit, count)
        )
    return times[0] / count * 1e6, times[1] / count * 1e6


def copy_and_wait(nbytes: int, count: int) -> tuple[float, float]:
    """Microseconds per download and wait: to pinned memory of which the program has an array, and to other."""
    with npusim.Simulation():
        source = npusim.ones(nbytes, dtype=npusim.uint8, device="npu")
        exposed, unexposed = (npusim.zeros(nbytes, dtype=npusim.uint8, pin_memory=True) for _ in range(2))
        _array = exposed.numpy()

        def download(host: npusim.Tensor) -> None:
            for _ in range(count):
                host.copy_(source, non_blocking=True)
                npusim.synchronize()

        times = best_seconds(partial(download, exposed), partial(download, unexposed))
    return times[0] / count * 1e6, times[1] / count * 1e6


def measure() -> Iterator[Row]:
    for statement in CALLS:
        ours, theirs = compare(statement, 16, 2000)
        yield Row(f"{statement}, 1 KiB", ours, "torch", theirs, "µs")
    for statement in ("x.fill_(1.0)", "x + y", "x.mul_(1.0)", "x.sum()"):
        ours, theirs = compare(statement, 2048, 3)
        yield Row(f"{statement}, 16 MiB", ours, "torch", theirs, "µs")
    with npusim.Simulation():
        arrays = npusim.zeros(64, 64, pin_memory=True).numpy(), np.zeros((64, 64), np.float32)
        for statement in ("a[3, 4]", "a[3] = 1", "a.sum()"):
            timers = (timeit.Timer(statement, globals={"a": array}) for array in arrays)
            ours, theirs = best_seconds(*(partial(timer.timeit, 2000) for timer in timers))
            yield Row(f"{statement} on a pinned array", ours * 500, "numpy", theirs * 500, "µs")
    for size, nbytes, count in (("1 KiB", 1 << 10, 500), ("4 MiB", 4 << 20, 20)):
        exposed, unexposed = copy_and_wait(nbytes, count)
        yield Row(f"copy and wait, exposed pinned buffer, {size}", exposed, "unexposed", unexposed, "µs")


if __name__ == "__main__":
    show(measure())
