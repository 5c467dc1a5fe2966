"""The search leaves out when blocks come free unless a run could tell. That must lose no outcome."""

import random
from itertools import product

import pytest

import npusim
from npusim.exploring.results import finding_key


def churn(seed):
    """Allocates, uses and frees on three streams, mostly with the waits and records that are needed."""
    rng = random.Random(seed)
    streams, live, seen = [npusim.Stream() for _ in range(3)], [], []
    for number in range(1, 11):
        stream, action = rng.choice(streams), rng.random()
        with npusim.stream(stream):
            if action < 0.4 or not live:
                pinned = rng.random() < 0.3
                tensor = npusim.empty(8, pin_memory=True) if pinned else npusim.empty(8, device="npu")
                tensor[: rng.choice([8] * 9 + [4])].fill_(number)
                live.append((tensor, stream))
                continue
            tensor, owner = live.pop(rng.randrange(len(live)))
            if rng.random() < 0.9:
                stream.wait_stream(owner)
            seen.append(npusim.empty(8, device="npu").copy_(tensor, non_blocking=True))
            if tensor.device.type == "npu" and rng.random() < 0.9:
                tensor.record_stream(stream if rng.random() < 0.9 else rng.choice(streams))
            del tensor
    npusim.synchronize()
    return [tensor.tolist() for tensor in seen]


def outcomes(exploration):
    assert exploration.complete
    return {(str(each.value), frozenset(map(finding_key, each.findings))) for each in exploration.outcomes}


def test_the_reduced_search_has_the_outcomes_of_the_full_one(seeds=range(24)):
    reduced = varied = 0
    for seed in seeds:
        options = {"profile": ("ascend-910b", "cuda-h100")[seed % 2], "schedules": 150}
        short = npusim.explore(lambda: churn(seed), **options)  # noqa: B023
        full = npusim.explore(lambda: (churn(seed), npusim.memory_stats())[0], **options)  # noqa: B023
        if not full.complete:
            continue
        assert outcomes(short) == outcomes(full), seed
        reduced += short.schedules < full.schedules
        varied += len(full.outcomes) > 1
    assert reduced > len(seeds) / 4 and varied > len(seeds) / 10


def test_a_tight_memory_limit_counts_as_noticing():
    def program():
        old = npusim.ones(1 << 22, device="npu")
        old.record_stream(npusim.Stream())
        del old
        return npusim.ones(1 << 20, device="npu").sum().item()

    assert npusim.explore(program).schedules == 1 < npusim.explore(program, memory="64MiB").schedules


@pytest.mark.parametrize(("steps", "elements"), [(1500, 64), (400, 1 << 24)])
def test_a_long_race_free_pipeline_takes_one_schedule(steps, elements):
    def pipeline():
        loader, main = npusim.Stream(), npusim.current_stream()
        host, total = npusim.ones(elements).pin_memory(), npusim.zeros(elements, device="npu")
        for _ in range(steps):
            with npusim.stream(loader):
                batch = host.to("npu", non_blocking=True)
            main.wait_stream(loader)
            batch.record_stream(main)
            total += batch

    exploration = npusim.explore(pipeline, schedules=3, data=elements < 100)
    assert (exploration.schedules, exploration.complete) == (1, True)


def pin_segments(seed):
    """Keeps some of its tensors, so that where they lie decides whether the last one fits."""
    rng = random.Random(seed)
    side, kept = npusim.Stream(), []
    for _ in range(5):
        tensor = npusim.empty(rng.choice([1, 2, 12, 30, 60]) << 18, device="npu")
        if rng.random() < 0.4:
            kept.append(tensor)
        else:
            tensor.record_stream(side)
        del tensor
    npusim.empty(rng.choice([12, 30, 60]) << 18, device="npu")


def test_the_reduced_search_misses_no_lack_of_memory():
    varied = 0
    for seed, mebibytes in product(range(9, 18), (80, 100, 600)):
        options = {"profile": "cuda-h100", "memory": f"{mebibytes}MiB", "data": False, "schedules": 300}
        short = npusim.explore(lambda: pin_segments(seed), **options)  # noqa: B023
        full = npusim.explore(lambda: (pin_segments(seed), npusim.memory_stats())[0], **options)  # noqa: B023
        endings = {each.ending for each in full.outcomes}
        assert {each.ending for each in short.outcomes} == endings, (seed, mebibytes)
        varied += len(endings) > 1
    assert varied
