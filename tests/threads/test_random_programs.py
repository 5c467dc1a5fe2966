"""Random programs in three threads, against reachability in the graph of their steps.

The test takes one step at a time, by bare locks that npusim cannot see. So every wait has returned before the next
step: a race with a task that some thread has waited for is advice, and any other is an error.
"""

import _thread
import random
import threading
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import pytest

import npusim
from tests.threads.channels import SEEN

# A barrier's `tell` would block the only thread that is running.
CHANNELS = [name for name in SEEN if name != "barrier"]


class Access(NamedTuple):
    step: int
    is_task: bool
    buffer: tuple
    elements: set
    writes: bool


class Oracle:
    """Each thread and stream has the set of steps that come before its next one."""

    def __init__(self):
        self.threads, self.streams = [set(), set(), set()], [set(), set(), set(), set()]
        self.accesses = []

    def severities(self, accesses, thread, before):
        """A thread's own access is ordered only by hand-overs, and a task also by what precedes it on its stream."""
        found = set()
        for new in accesses:
            for old in self.accesses:
                meet = old.buffer == new.buffer and old.elements & new.elements and (old.writes or new.writes)
                is_ordered = old.step in (before if old.is_task else self.threads[thread])
                if meet and (old.is_task or new.is_task) and not is_ordered:
                    is_known = any(old.step in known for known in self.threads)
                    found.add("advice" if is_known else "error")
        self.accesses += accesses
        return found

    def tasks_before(self, steps):
        return steps - {access.step for access in self.accesses if not access.is_task}


@contextmanager
def three_threads():
    """Yields a function that calls another in one of them, and waits for that."""
    go, done, job = [_thread.allocate_lock() for _ in range(3)], _thread.allocate_lock(), [None]

    def serve(index):
        while go[index].acquire() and job[0] is not None:
            try:
                job[0]()
            finally:
                done.release()

    def run(index, function):
        job[0] = function
        go[index].release()
        done.acquire()

    for lock in (*go, done):
        lock.acquire()
    threads = [threading.Thread(target=serve, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    try:
        yield run
    finally:
        job[0] = None
        for lock, thread in zip(go, threads, strict=True):
            lock.release()
            thread.join()


def counts(sim):
    totals = Counter()
    for finding in sim.findings:
        totals[finding.severity] += finding.count
    return totals


def check_program(seed, seen):
    chance, oracle = random.Random(seed), Oracle()
    with npusim.Simulation(profile="cuda-h100", devices=2, on_finding="collect") as sim:
        streams = [npusim.Stream(index // 2) for index in range(4)]
        on_device = [npusim.zeros(8, device=f"npu:{index}") for index in range(2)]
        pinned = [npusim.zeros(8).pin_memory() for _ in range(2)]
        npusim.synchronize(0), npusim.synchronize(1)

        def take_step(step, run):
            thread, lane, slot = chance.randrange(3), chance.randrange(4), chance.randrange(2)
            start = chance.randrange(7)
            part, elements = slice(start, start + 2), {start, start + 1}
            host, device, stream = pinned[slot][part], on_device[lane // 2][part], streams[lane]
            kind = chance.choice(["copy", "copy", "touch", "touch", "wait", "wait", "hand over", "hand over"])
            writes_host = chance.random() < 0.5
            if kind == "wait":
                run(thread, stream.synchronize)
                oracle.threads[thread] |= oracle.tasks_before(oracle.streams[lane])
            elif kind == "hand over":
                tell, hear = SEEN[chance.choice(CHANNELS)]()
                run(thread, tell)
                run(other := (thread + chance.choice((1, 2))) % 3, hear)
                oracle.threads[other] |= oracle.threads[thread]
            elif kind == "touch":
                run(thread, host.zero_ if writes_host else host.tolist)
                oracle.threads[thread].add(step)
                access = Access(step, False, ("pinned", slot), elements, writes_host)
                return oracle.severities([access], thread, oracle.threads[thread])
            else:

                def copy():
                    with npusim.stream(stream):
                        (host.copy_(device, True) if writes_host else device.copy_(host, True))

                run(thread, copy)
                oracle.streams[lane] |= {step, *oracle.threads[thread]}
                accesses = [
                    Access(step, True, ("pinned", slot), elements, writes_host),
                    Access(step, True, ("device", lane // 2), elements, not writes_host),
                ]
                return oracle.severities(accesses, thread, oracle.streams[lane])
            return set()

        with three_threads() as run:
            for step in range(40):
                before = counts(sim)
                expected = take_step(step, run)
                found = set(counts(sim) - before)
                # Where there is an error, advice about an older task of that stream would say nothing more.
                worst = max(expected, default=None)
                assert max(found, default=None) == worst, f"seed {seed}, step {step}"
                seen[worst] += 1


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_each_step_gets_the_oracles_verdict(first):
    seen = Counter()
    for seed in range(first, first + 20):
        check_program(seed, seen)
    assert min(seen[verdict] for verdict in (None, "advice", "error")) >= 10
