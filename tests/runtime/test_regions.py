"""Regions and access histories against plain sets of addresses."""

import random
from types import SimpleNamespace

import numpy as np

from npurt.checking.access_history import AccessHistory
from npurt.memory import regions


def random_region(rng, span=300):
    if rng.random() < 0.2:
        starts, width = [rng.randrange(span) for _ in range(rng.randint(1, 5))], rng.randint(1, 4)
        region = regions.scattered(np.array(starts) + 1000, width)
    else:
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
        strides = [rng.choice((0, 1, 2, 4, 6, 8, 15, 32, 64, -8)) for _ in shape]
        first, width = rng.randrange(span), rng.choice((1, 2, 4))
        starts = [first + int(np.dot(index, strides)) for index in np.ndindex(*shape)]
        region = regions.strided(first + 1000, width, shape, strides)
    return region, {1000 + start + byte for start in starts for byte in range(width)}


def addresses(region):
    return {at for start, end in zip(*regions.runs(region), strict=True) for at in range(start, end)}


def add(history, region, id):
    history.add(region, SimpleNamespace(id=id), None)


def test_overlap_is_exact():
    rng = random.Random(0)
    for _ in range(10_000):
        (a, in_a), (b, in_b) = random_region(rng, 60), random_region(rng, 60)
        assert regions.overlaps(a, b) == bool(in_a & in_b)


def test_runs_and_cutting_are_exact():
    rng = random.Random(1)
    for _ in range(2000):
        region, held = random_region(rng)
        low = rng.randrange(950, 1400)
        high = low + rng.randrange(1, 100)
        rest = regions.without(region, low, high)
        assert addresses(region) == held
        assert (addresses(rest) if rest else set()) == held - set(range(low, high))


def test_a_history_finds_the_newest_conflict_however_much_it_has_dropped():
    rng = random.Random(2)
    for span in (200, 4000):
        kept, history = AccessHistory(None, True, False, lambda stream: 0), []
        for id in range(1, 1500):
            region, held = random_region(rng, span)
            add(kept, region, id)
            history.append((id, held))
            probe, probed = random_region(rng, span)
            ordered = rng.randrange(id)
            expected = max((old for old, held in history if old > ordered and held & probed), default=None)
            assert max((entry.task.id for entry in kept.conflicts(probe, ordered)), default=None) == expected


def test_a_history_stays_bounded_when_the_host_never_waits():
    rng, kept = random.Random(3), AccessHistory(None, True, False, lambda stream: 0)
    for id in range(1, 20_000):
        region = regions.dense(rng.randrange(4000), rng.randrange(1, 500))
        add(kept, region, id)
    assert len(list(kept)) < 600
