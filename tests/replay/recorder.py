"""Makes snapshots of known programs, with the allocator over the mock device."""

import io
import pickle
from contextlib import nullcontext, suppress

from npurt.reporting.sites import here
from npurt.support.errors import OutOfMemoryError
from npusim._simulation.snapshot import describe
from npusim.replay import reader
from npusim.replay.loading import Snapshot
from tests.allocator.driving import apply, trace
from tests.allocator.mock import CUDA, make


def perform(allocator, lines, tolerate_failure=True):
    blocks, site = {}, here()
    for line in lines:
        with suppress(OutOfMemoryError) if tolerate_failure else nullcontext():
            apply(allocator, blocks, line, site)


def record(name, rules=CUDA, text=None, lines=1500, max_entries=10**6, falling=False):
    """The allocator after the first lines of a recorded trace."""
    header, operations = trace(name)
    allocator = make(rules, header["config"] if text is None else text, header["capacity"], falling)
    allocator.start_history(max_entries)
    perform(allocator, operations[:lines])
    return allocator


def plain(*allocators):
    return describe(dict(enumerate(allocators)), len(allocators))


def parse(snapshot):
    return Snapshot.from_plain(reader.read(io.BytesIO(pickle.dumps(snapshot))))
