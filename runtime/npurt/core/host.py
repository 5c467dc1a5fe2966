"""The host: the program that issues work, with its time, what it has waited for, and its current streams."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf
from threading import get_ident

from npurt.core.devices import Devices
from npurt.core.instruments import Instruments
from npurt.core.streams import Clock, Point, Stream, joined
from npurt.core.task_queue import TaskQueue
from npurt.core.tasks import Task


@dataclass(slots=True)
class Selection:
    """A current device, and the current stream of each device that has had one set. Never changed once made.

    It counts only for the `host` and `thread` that made it: a context can be copied to another thread, which
    must still start on the default stream. Inside a `with` block, `entered` is that block's stream and
    `outer` is the selection from before it.
    """

    host: Host | None
    thread: int
    device: int
    streams: Mapping[int, Stream]
    entered: Stream | None = None
    outer: Selection | None = None


_DEFAULTS = Selection(None, 0, 0, {})
# A context variable, so that each thread and each trio task has a selection of its own.
selection: ContextVar[Selection] = ContextVar("npurt.selection", default=_DEFAULTS)


class Host:
    """`now` is its time in nanoseconds. For `clock`, see Note [Vector clocks]."""

    def __init__(self, devices: Devices, instruments: Instruments) -> None:
        self.now = 0
        self.clock: Clock = {}
        # When one of its trio tasks next wakes by itself. A loop that polls does not skip past that time.
        self.next_deadline: Callable[[], float] = lambda: inf
        self._devices = devices
        self._instruments = instruments
        self._drained: dict[TaskQueue, int] = {}
        # The selection inside each stream's last `with` block, which a loop will want again.
        self._last_blocks: dict[Stream, Selection] = {}

    # What it knows

    def ordered_through(self, stream: Stream) -> int:
        """The id up to which the host has seen a stream's tasks complete."""
        return self.clock.get(stream, 0)

    def has_seen(self, task: Task) -> bool:
        return task.id <= self.clock.get(task.stream, 0)

    def has_seen_all_of(self, stream: Stream) -> bool:
        return stream.last is None or self.has_seen(stream.last)

    def learn(self, point: Point) -> None:
        """Order all that the host does from now on after a point."""
        self.clock = joined(self.clock, point.clock_after())

    def note_drain(self, queue: TaskQueue, last_id: int) -> None:
        """The host has waited for a queue to submit its tasks up to this id."""
        self._drained[queue] = last_id

    def submitted_through(self, queue: TaskQueue) -> int:
        """The id up to which the host knows that a queue's tasks have left it."""
        completed = [id for stream, id in self.clock.items() if stream.queue is queue]
        return max([self._drained.get(queue, 0), *completed])

    def may_be_queued(self, task: Task) -> bool:
        """Whether the task may still be in its task queue, for all that the host knows."""
        queue = task.stream.queue
        return queue.is_on and task.id > self.submitted_through(queue)

    # Its current device and streams

    def selection(self) -> Selection:
        selected = selection.get()
        if selected.host is self and selected.thread == get_ident():
            return selected
        return _DEFAULTS

    def current_device(self) -> int:
        return self.selection().device

    def current_stream(self, device: int | None = None) -> Stream:
        """That of a device, or else of the current device."""
        selected = self.selection()
        if device is None:
            device = selected.device
        return selected.streams.get(device) or self._devices[device].default_stream

    def set_device(self, index: int) -> None:
        self._devices.check(index)
        selection.set(replace(self.selection(), host=self, thread=get_ident(), device=index))

    def set_stream(self, stream: Stream, for_block: bool = False) -> None:
        """Make a stream and its device current. With `for_block`, that lasts until the matching `leave_stream`."""
        old = self.selection()
        if for_block:
            selection.set(self._selection_for_block(stream, old))
        else:
            device = stream.device.index
            streams = {**old.streams, device: stream}
            selection.set(Selection(self, get_ident(), device, streams, old.entered, old.outer))
        for instrument in self._instruments.active:
            instrument.stream_changed(_stream_beside(stream, old), stream)

    def _selection_for_block(self, stream: Stream, outer: Selection) -> Selection:
        thread = get_ident()
        inner = self._last_blocks.get(stream)
        if inner is None or inner.outer is not outer or inner.thread != thread:
            device = stream.device.index
            inner = Selection(self, thread, device, {**outer.streams, device: stream}, stream, outer)
            self._last_blocks[stream] = inner
        return inner


def leave_stream() -> None:
    """Go back to the streams and the device from before the innermost `Host.set_stream` that was for a block."""
    inner = selection.get()
    host, entered, outer = inner.host, inner.entered, inner.outer
    if host is None or entered is None or outer is None:
        return
    if len(inner.streams) > 1:
        # As in PyTorch, the block restores two devices' streams. One that was set on a third device stays set.
        restored = entered.device.index, outer.device
        kept = {device: stream for device, stream in inner.streams.items() if device not in restored}
        outer = replace(outer, host=host, thread=inner.thread, streams={**outer.streams, **kept})
    selection.set(outer)
    for instrument in host._instruments.active:
        instrument.stream_changed(_stream_beside(entered, inner), _stream_beside(entered, outer))


def _stream_beside(stream: Stream, selected: Selection) -> Stream:
    """The current stream of `stream`'s device under a selection."""
    return selected.streams.get(stream.device.index, stream.device.default_stream)
