"""What an allocation costs, against PyTorch's on the CPU and as blocks pile up; and what a replay costs."""

import gc
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from harness import Row, best_seconds, show

import npusim
from npusim._simulation.snapshot import write_snapshot
from npusim.replay.loading import load_snapshot
from npusim.replay.study import study

# Short turns, so that on a busy machine the slower side too gets some that nothing interrupts.
CALLS, ROUNDS = 500, 200


def churn(empty: Callable[..., object], sizes: Sequence[int], device: str) -> Callable[[], None]:
    def work() -> None:
        for size in sizes:
            empty(size, device=device)

    return work


def against_torch(case: str, sizes: Sequence[int]) -> Row:
    def theirs() -> None:
        for size in sizes:
            torch.empty(size)

    with npusim.Simulation():
        seconds = best_seconds(churn(npusim.empty, sizes, "npu"), theirs, rounds=ROUNDS)
    ours, peer = (each / len(sizes) * 1e6 for each in seconds)
    return Row(f"empty + free, {case}", ours, "torch.empty", peer, "µs")


def among(live: int, holes: bool, sizes: Sequence[int]) -> float:
    """Microseconds for each allocation beside `live` blocks, which may have a free block between each two."""
    chance = random.Random(0)
    with npusim.Simulation():
        held = [npusim.empty(chance.randrange(1, 2000), device="npu") for _ in range(live * (1 + holes))]
        if holes:
            del held[::2]
        gc.collect()
        return best_seconds(churn(npusim.empty, sizes, "npu"), rounds=ROUNDS)[0] / len(sizes) * 1e6


def replay_rows() -> Iterator[Row]:
    """A training-like run: each step allocates activations of a random length, and frees them in reverse."""
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pickle")
        with npusim.Simulation(profile="cuda-h100", data=False, memory_history=True) as simulation:
            for _ in range(170):
                length = chance.randrange(128, 2048)
                held = [npusim.empty(length * width, device="npu") for width in (16, 768, 3072, 2304) * 50]
                while held:
                    held.pop()
            write_snapshot(simulation.runtime, path)
        loading, unpickling = best_seconds(
            lambda: load_snapshot(path), lambda: pickle.loads(path.read_bytes()), rounds=3
        )
        yield Row("load and check a snapshot of 100,000 events", loading, "pickle.loads", unpickling, "s")
        (whole,) = best_seconds(lambda: study(load_snapshot(path)), rounds=1)
        yield Row("replay it, with every sensible setting", whole, "pickle.loads", unpickling, "s")


def measure() -> Iterator[Row]:
    chance = random.Random(1)
    one_size = [16] * CALLS
    mixed = chance.choices([int(2 ** chance.uniform(2, 20)) for _ in range(200)], k=CALLS)
    yield against_torch("64 bytes", one_size)
    yield against_torch("200 sizes up to 4 MiB", mixed)
    for case, holes, sizes in (("", False, one_size), (" and as many holes", True, mixed)):
        many, few = among(100_000, holes, sizes), among(100, holes, sizes)
        yield Row(f"empty + free, 100,000 live blocks{case}", many, "with 100", few, "µs", limit=2)
    yield from replay_rows()


if __name__ == "__main__":
    show(measure())
