"""Every field of every line that PyTorch's own allocator answered."""

import pytest

from npurt.allocator.stats import flatten
from npurt.support.errors import OutOfMemoryError
from tests.allocator.driving import NAMES, apply, trace
from tests.allocator.mock import CUDA, make

INPUTS = ("op", "id", "size", "stream")


def placement(block):
    if block is None:
        return {"segment": None, "offset": None, "block": 0}
    return {
        "segment": block.extent.ordinal,
        "offset": block.address - block.extent.address,
        "block": block.size,
    }


def answer(allocator, blocks, line):
    fields = allocator.backend.calls = {}
    try:
        apply(allocator, blocks, line)
        if line["op"] == "alloc":
            fields.update(placement(blocks.get(line["id"])))
    except OutOfMemoryError:
        fields["oom"] = True
    if line["op"] == "stats":
        fields.update(flatten(allocator.memory_stats()))
    fields.update(allocated=allocator.allocated, reserved=allocator.reserved)
    if allocator.stats.waiting_bytes:
        fields["active"] = allocator.allocated + allocator.stats.waiting_bytes
    return fields


def test_all_traces_are_present():
    assert len(NAMES) == 16


@pytest.mark.parametrize("name", NAMES)
def test_trace(name):
    header, lines = trace(name)
    allocator, blocks = make(CUDA, header["config"], header["capacity"]), {}
    for number, line in enumerate(lines, 2):
        expected = {key: value for key, value in line.items() if key not in INPUTS}
        assert answer(allocator, blocks, line) == expected, f"line {number}: {line['op']}"
