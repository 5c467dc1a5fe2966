"""Which streams were current when each autograd node was made.

PyTorch's own record is useless here, since a backend written in Python has one stream in C++. But it makes
that record through our device guard, which thus hears of every node on the device, in the thread and the task
that make it. Nodes are numbered, so it is enough to note the numbers at which the streams differ from before.
Nothing is noted until a program first changes stream.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_right
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from npurt import Instrument, current_runtime
from npusim.torch._autograd import node_numbers
from npusim.torch._compat.private import next_node_number

if TYPE_CHECKING:
    from npurt import Runtime, Stream

REMEMBERED_RUNS = 1 << 17  # for each thread
REMEMBERED_THREADS = 1 << 14

#: A device and a stream's handle, for each device that is off its default stream. Handles keep no simulation alive.
Selection = frozenset[tuple[int, int]]


class Run(NamedTuple):
    """Nodes that one thread made in a row, under the same streams. Runs sort by age, across threads."""

    age: int
    first: int
    selection: Selection

    def stream(self, runtime: Runtime, device: int) -> Stream:
        handle = dict(self.selection).get(device)
        stream = None if handle is None else runtime.devices.stream_with_handle(handle)
        return stream or runtime.devices[device].default_stream


_UNNOTED = Run(0, 0, frozenset())
_first = attrgetter("first")
_ages = itertools.count(1)


class History:
    """One simulation's runs."""

    def __init__(self) -> None:
        #: Every selection under which a node may have been made.
        self.selections = {_UNNOTED.selection}
        self._runs_by_thread: dict[int, list[Run]] = {}
        self._newest = _UNNOTED

    def note(self, first: int, selection: Selection) -> None:
        """This thread has made nodes from number `first` on."""
        threads = self._runs_by_thread
        runs = threads.setdefault(node_numbers.range_of(first), [])
        if runs and runs[-1] is self._newest and runs[-1].selection == selection:
            return
        self._newest = run = Run(next(_ages), first, selection)
        runs.append(run)
        self.selections.add(selection)
        if len(runs) > 2 * REMEMBERED_RUNS:
            del runs[:-REMEMBERED_RUNS]
        if len(threads) > 2 * REMEMBERED_THREADS:
            newest = sorted(threads.items(), key=lambda item: item[1][-1:])[-REMEMBERED_THREADS:]
            self._runs_by_thread = dict(newest)

    def run_of(self, number: int) -> Run:
        runs = self._runs_by_thread.get(node_numbers.range_of(number), ())
        place = bisect_right(runs, number, key=_first)
        return runs[place - 1] if place else _UNNOTED


class _Thread(threading.local):
    #: The number of the first node that has yet to be noted.
    unnoted: int | None = None


_thread = _Thread()
histories: WeakKeyDictionary[Runtime, History] = WeakKeyDictionary()
#: Whether any stream has been changed in this process. The guard has no time for a finer test.
is_noting = False


def selection(runtime: Runtime, replacement: Stream | None = None) -> Selection:
    """The streams that are current, but for `replacement` on its device."""
    streams = runtime.host.selection().streams
    if replacement is not None:
        streams = {**streams, replacement.device.index: replacement}
    return frozenset([(device, stream.handle) for device, stream in streams.items() if stream.stream_id])


def starting_now(runtime: Runtime) -> Run:
    return Run(next(_ages), next_node_number(), selection(runtime))


class StreamChanges(Instrument):
    """A custom function's node is numbered before its forward runs, which may change stream for a while."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def stream_changed(self, old: Stream, new: Stream) -> None:
        global is_noting
        if old is not new:
            is_noting = True
            if self._runtime not in histories:
                histories.setdefault(self._runtime, History())
            note_nodes(old)


def note_nodes(replacement: Stream | None = None) -> None:
    """Put this thread's nodes since the last call down to the streams that are current."""
    first, number = _thread.unnoted, next_node_number()
    if first == number:
        return
    if first is None:
        # So far the thread has been on default streams.
        node_numbers.claim_range()
        number = next_node_number()
    elif (history := histories.get(runtime := current_runtime())) is not None:
        history.note(first, selection(runtime, replacement))
    _thread.unnoted = number
