import pytest

from npurt.allocator.config import load_config
from npurt.allocator.pinned import PinnedAllocator
from npurt.support.errors import OutOfMemoryError
from tests.allocator.mock import CUDA, GIB, MIB, MockDevice


def make(text=""):
    return PinnedAllocator(MockDevice(GIB), CUDA, load_config(CUDA, text))


def test_sizes_round_up_to_a_power_of_two():
    assert [make().allocate(nbytes, None).size for nbytes in (1, 2, 3, 512, 513)] == [1, 2, 4, 512, 1024]


def test_the_last_block_freed_is_the_first_reused():
    allocator = make()
    first, second = allocator.allocate(100, None), allocator.allocate(128, None)
    allocator.free(first)
    allocator.free(second)
    assert [allocator.allocate(65, None) for _ in range(2)] == [second, first]


def test_an_unfinished_event_holds_back_later_ones_on_any_stream():
    allocator = make()
    blocks = [allocator.allocate(64, None) for _ in range(2)]
    for stream, block in enumerate(blocks):
        allocator.record_stream(block, stream)
        allocator.free(block)
    allocator.backend.finish(1)
    assert allocator.allocate(64, None) not in blocks
    allocator.backend.finish(0)
    assert allocator.allocate(64, None) is blocks[1]


def test_limits_keep_exact_sizes_and_bypass_the_cache():
    allocator = make("pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:4")
    cached, uncached = allocator.allocate(3 * MIB, None), allocator.allocate(5 * MIB, None)
    assert (cached.size, uncached.size) == (3 * MIB, 5 * MIB)
    allocator.free(cached)
    allocator.free(uncached)
    assert allocator.backend.used == 3 * MIB


def test_an_unrounded_block_serves_smaller_requests_of_its_class():
    allocator = make("pinned_max_round_threshold_mb:1")
    large, small = allocator.allocate(7 * MIB, None), allocator.allocate(5 * MIB, None)
    allocator.free(large)
    allocator.free(small)
    assert allocator.allocate(3 * MIB, None) not in (large, small)
    assert allocator.allocate(6 * MIB, None) is large
    assert allocator.stats.active_bytes.current == 10 * MIB


def test_empty_cache_leaves_blocks_that_are_in_flight():
    allocator = make()
    idle, busy = allocator.allocate(64, None), allocator.allocate(256, None)
    allocator.record_stream(busy, 0)
    allocator.free(idle)
    allocator.free(busy)
    allocator.empty_cache()
    stats = allocator.stats.report()
    assert (
        stats["allocated_bytes"]
        == stats["active_bytes"]
        == {"current": 256, "peak": 320, "allocated": 320, "freed": 64}
    )
    assert (stats["num_host_alloc"], stats["num_host_free"]) == (2, 1)


def test_a_refusal_is_out_of_memory():
    with pytest.raises(OutOfMemoryError, match="pinned host memory"):
        make().allocate(2 * GIB, None)
