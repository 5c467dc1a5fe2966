"""Makes a recording's requests of an allocator."""

from collections import deque
from collections.abc import Callable
from operator import length_hint
from typing import Any

from npurt import OutOfMemoryError
from npurt.allocator.blocks import Block
from npurt.allocator.caching import CachingAllocator
from npurt.allocator.config import UNLIMITED, AllocatorConfig
from npurt.allocator.rules import AllocatorRules
from npusim.replay.device import ReplayDevice
from npusim.replay.recording import ALLOC, COMPLETE, DEFER, EMPTY_CACHE, EXPECT, FREE, Outcome, Recording
from npusim.replay.restoring import restore


class Player:
    """One run of a recording on a device of `capacity` bytes.

    `as_recorded` starts from the recorded layout and takes the recorded addresses for new segments, which
    suits only the recorded settings. Otherwise the blocks that were live at the start are allocated anew.
    """

    def __init__(
        self,
        recording: Recording,
        rules: AllocatorRules,
        config: AllocatorConfig,
        capacity: int,
        as_recorded: bool,
    ) -> None:
        self.recording = recording
        self.as_recorded = as_recorded
        self.device = ReplayDevice(capacity, recording.slots)
        self.allocator = CachingAllocator(self.device, rules, config, recording.device)
        self.blocks: list[Any] = [None] * recording.slots
        self.played = 0  # how many steps were taken

    def play(self) -> bool:
        """Run to the end, or until memory runs out where the program would have died. True if it fits."""
        try:
            self._start()
            self._take_steps(self._allocate_function())
        except OutOfMemoryError:
            return False
        return True

    def _start(self) -> None:
        allocator, device = self.allocator, self.device
        if self.as_recorded:
            device.room = UNLIMITED
            fixed = restore(allocator, self.recording, self.blocks)
            device.used += fixed
            device.room, device.grants = device.capacity, 0
            if device.used > min(device.capacity, allocator.limit):
                allocator.empty_cache()
                allocator.stats.reset_peaks()
            if device.used > min(device.capacity, allocator.limit):
                raise OutOfMemoryError
        for slot, old in enumerate(self.recording.old_blocks):
            if self.blocks[slot] is None:
                stream = self.recording.stream_of(old.address, old.stream)
                self.blocks[slot] = allocator.allocate(old.requested, stream, None)

    def _take_steps(self, allocate: Callable[[int, int, Any], Block]) -> None:
        allocator, device, blocks = self.allocator, self.device, self.blocks
        free = allocator.free
        steps = iter(self.recording.steps)
        try:
            for kind, slot, size, stream, answer in steps:
                if kind == ALLOC:
                    blocks[slot] = allocate(size, stream, None)
                elif kind == FREE:
                    free(blocks[slot])
                    blocks[slot] = None
                elif kind == DEFER:
                    device.freeing = slot
                    allocator.record_stream(blocks[slot], stream)
                    free(blocks[slot])
                elif kind == COMPLETE:
                    device.completed[slot] = True
                elif kind == EXPECT:
                    self._expect(answer)
                elif kind == EMPTY_CACHE:
                    allocator.empty_cache()
                else:
                    self._repeat_failure(max(size - allocator.rules.request_padding, 1), stream, answer)
        finally:
            self.played = len(self.recording.steps) - length_hint(steps)

    def _allocate_function(self) -> Callable[[int, int, Any], Block]:
        return self.allocator.allocate

    def _expect(self, outcome: Outcome) -> None:
        if self.as_recorded:
            self.device.offers = deque(outcome.grown)

    def _repeat_failure(self, size: int, stream: int, survived: bool) -> None:
        """The recording cannot say how long the block would have lived, so it need only fit for a moment."""
        try:
            self.allocator.free(self.allocator.allocate(size, stream, None))
        except OutOfMemoryError:
            if not survived:
                raise
