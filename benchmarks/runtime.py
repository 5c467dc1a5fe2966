"""The cost of one checked copy, from the call to its completion, through the native API and under trio."""

from collections.abc import Iterator
from functools import partial

import trio
from baselines import STREAMS, sanitizer_checks, simpy_copies
from harness import Row, best_seconds, on_empty_stack, show

import npusim

COUNT = 20_000


def lanes() -> list[tuple[npusim.Stream, npusim.Tensor, npusim.Tensor]]:
    made = [
        (npusim.Stream(), npusim.empty(16, device="npu"), npusim.ones(16).pin_memory())
        for _ in range(STREAMS)
    ]
    npusim.synchronize()
    return made


def switching_every_copy(profile: str) -> None:
    with npusim.Simulation(profile=profile):
        work = lanes()
        for task in range(COUNT):
            stream, target, source = work[task % STREAMS]
            with npusim.stream(stream):
                target.copy_(source, non_blocking=True)
        npusim.synchronize()


def switching_every_fifty(profile: str) -> None:
    with npusim.Simulation(profile=profile):
        work = lanes()
        for batch in range(COUNT // 50):
            stream, target, source = work[batch % STREAMS]
            with npusim.stream(stream):
                for _ in range(50):
                    target.copy_(source, non_blocking=True)
        npusim.synchronize()


def awaiting_every_fifty(profile: str) -> None:
    async def feed(stream: npusim.Stream, target: npusim.Tensor, source: npusim.Tensor) -> None:
        with npusim.stream(stream):
            for _ in range(COUNT // 50 // STREAMS):
                for _ in range(50):
                    target.copy_(source, non_blocking=True)
                await npusim.wait(stream)

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            for lane in lanes():
                nursery.start_soon(feed, *lane)

    with npusim.Simulation(profile=profile):
        npusim.run(main)


def measure() -> Iterator[Row]:
    cases = {
        "64-byte copy, another stream each time": switching_every_copy,
        "64-byte copy, another stream every 50": switching_every_fifty,
        "64-byte copy, four trio tasks awaiting every 50": awaiting_every_fifty,
    }
    works = {
        f"{case}, {profile}": partial(work, profile)
        for case, work in cases.items()
        for profile in ("ascend-910b", "cuda-h100")
    }
    peers = partial(simpy_copies, COUNT), on_empty_stack(sanitizer_checks, COUNT)
    simpy, sanitizer, *ours = (seconds / COUNT * 1e6 for seconds in best_seconds(*peers, *works.values()))
    for case, cost in zip(works, ours, strict=True):
        yield Row(case, cost, "simpy_copies", simpy, "µs", 1 / 2)
        yield Row(case, cost, "sanitizer_checks", sanitizer, "µs")


if __name__ == "__main__":
    show(measure())
