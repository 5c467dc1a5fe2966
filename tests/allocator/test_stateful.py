"""Random operations, with the allocator's invariants checked after each against books kept apart from it."""

import random
from itertools import pairwise

import numpy as np
import pytest

from npurt.allocator.blocks import FREE, LIVE, UNMAPPED, WAITING
from npurt.allocator.config import update_config
from npurt.allocator.stats import flatten
from npurt.support.errors import OutOfMemoryError
from tests.allocator.mock import ASCEND, CUDA, MIB, make

SETTINGS = [
    "",
    "expandable_segments:True",
    "expandable_segments:True,roundup_power2_divisions:8,per_process_memory_fraction:0.9",
    "max_split_size_mb:20,roundup_power2_divisions:2",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.8,large_segment_size_mb:12",
]
CASES = [(rules, text) for rules in (CUDA, ASCEND) for text in SETTINGS]
CASES += [(ASCEND, "multi_stream_lazy_reclaim:True"), (CUDA, "expandable_segments:True,max_split_size_mb:24")]


class Machine:
    """Each 512 bytes of the device hold a stamp: that of the allocation that was given them last."""

    def __init__(self, allocator, seed):
        self.allocator, self.device, self.random = allocator, allocator.backend, random.Random(seed)
        self.stamps = {}
        self.live = {}  # stamp: (block, the stamps under it, nbytes, the streams that it must wait for)
        self.deferred = []  # (stamp, the stamps under it, its events)
        self.count = self.peak = 0

    def allocate(self):
        nbytes = int(
            2 ** self.random.uniform(0, 25.5) if self.random.random() < 0.5 else self.random.uniform(1, 24e6)
        )
        stream = self.random.randrange(3)
        try:
            block = self.allocator.allocate(nbytes, stream, None)
        except OutOfMemoryError:
            return
        assert block.size >= nbytes + self.allocator.rules.request_padding
        assert block.segment.pool.stream == stream
        memory = self.stamps.setdefault(block.extent.ordinal, np.zeros(block.segment.size // 512, np.int16))
        start = (block.address - block.extent.address) // 512
        held = memory[start : start + block.size // 512]
        assert held.size * 512 == block.size
        self.count += 1
        held[:] = self.count
        self.live[self.count] = (block, held, nbytes, set())

    def record_stream(self):
        block, _, _, streams = self.random.choice(list(self.live.values()))
        stream = self.random.randrange(3)
        self.allocator.record_stream(block, stream)
        if stream != block.segment.pool.stream or self.allocator.rules.records_own_stream:
            streams.add(stream)

    def free(self):
        stamp = self.random.choice(list(self.live))
        block, held, _, streams = self.live.pop(stamp)
        assert (held == stamp).all()
        self.allocator.free(block)
        self.deferred.append((stamp, held, [(stream, self.device.recorded[stream]) for stream in streams]))

    def step(self):
        roll = self.random.random()
        if roll < 0.42 or not self.live:
            self.allocate()
        elif roll < 0.8:
            self.free()
        elif roll < 0.92:
            self.record_stream()
        elif roll < 0.99:
            self.device.finish(self.random.randrange(3))
        else:
            self.allocator.empty_cache()
        self.deferred = [each for each in self.deferred if not all(map(self.device.done, each[2]))]
        assert all((held == stamp).all() for stamp, held, _ in self.deferred)

    def check_tiling(self):
        everything = []
        for segment in self.allocator.segments.held:
            blocks = list(segment.blocks())
            assert (blocks[0].address, blocks[0].prev) == (segment.extent.address, None)
            assert sum(block.size for block in blocks) == segment.size
            for block, after in pairwise(blocks):
                assert (after.address, after.prev) == (block.address + block.size, block)
                assert not (block.state == after.state and block.state in (FREE, UNMAPPED))
            everything += blocks
        pools = list(self.allocator.pools())
        assert {b for pool in pools for b in pool.blocks()} == {b for b in everything if b.state == FREE}
        assert {b for pool in pools for b in pool.unmapped} == {b for b in everything if b.state == UNMAPPED}
        assert {each[0] for each in self.live.values()} == {b for b in everything if b.state == LIVE}
        for pool in pools:
            order = [(block.size, block.address) for block in pool.blocks()]
            assert order == sorted(order)
        return everything

    def check_counters(self, everything):
        stats = dict(flatten(self.allocator.memory_stats()))
        for pool, kinds in (("all", (True, False)), ("small_pool", (True,)), ("large_pool", (False,))):
            blocks = [block for block in everything if block.segment.pool.small in kinds]
            live = [block for block in blocks if block.state == LIVE]
            active = [block for block in blocks if block.state in (LIVE, WAITING)]
            fixed = [block for block in blocks if not block.segment.page]
            split = [block for block in fixed if block.state == FREE and block.size < block.segment.size]
            expected = {
                "allocation": len(live),
                "allocated_bytes": sum(block.size for block in live),
                "active": len(active),
                "active_bytes": sum(block.size for block in active),
                "requested_bytes": sum(block.requested for block in active),
                "inactive_split": len(split),
                "inactive_split_bytes": sum(block.size for block in split),
                "segment": len({block.segment for block in fixed}),
                "reserved_bytes": sum(block.size for block in blocks if block.state != UNMAPPED),
            }
            for name, level in expected.items():
                key = f"{name}.{pool}."
                assert stats[key + "current"] == level == stats[key + "allocated"] - stats[key + "freed"], key
                assert stats[key + "peak"] >= level
        self.peak = max(self.peak, self.allocator.allocated)
        assert stats["allocated_bytes.all.peak"] == self.peak
        assert stats["allocation.all.allocated"] == self.count
        assert self.allocator.reserved == self.device.used <= self.device.capacity

    def run(self, steps):
        for _ in range(steps):
            self.step()
            self.check_counters(self.check_tiling())

    def finish(self):
        while self.live:
            self.free()
        self.allocator.empty_cache()
        assert self.allocator.reserved == self.device.used == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("rules", "text"), CASES, ids=lambda each: getattr(each, "device_word", each))
def test_invariants_hold(rules, text, seed):
    machine = Machine(make(rules, text, capacity=200 * MIB), seed)
    machine.run(700)
    assert machine.allocator.stats.retries > 0
    machine.finish()


def test_invariants_hold_when_expandable_segments_are_switched_on_and_off():
    machine = Machine(make(CUDA, capacity=300 * MIB), seed=3)
    for value in [True, False] * 3:
        allocator = machine.allocator
        allocator.configure(update_config(CUDA, allocator.config, f"expandable_segments:{value}"))
        machine.run(150)
    machine.finish()
