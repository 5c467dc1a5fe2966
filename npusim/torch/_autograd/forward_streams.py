"""Which streams were current when each autograd node was made.

On CUDA, PyTorch stores the current stream in each node. For a backend written in Python it always stores the
same stream. But to do so it calls our device guard, in the thread and the task that make the node, so the guard
hears of every node on the device. Nodes are numbered in order, so it is enough to note each number at which the
current streams differ from before. Nothing is noted until a program first changes stream.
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

#: Pairs of a device and its current stream's handle, for the devices that are not on their default streams.
#: A handle, unlike a stream, does not keep its simulation alive.
Selection = frozenset[tuple[int, int]]


class Run(NamedTuple):
    """Nodes that one thread made in a row, under the same streams. Runs sort by age, across threads."""

    age: int
    #: The number of its first node.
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
            oldest_first = sorted(threads, key=lambda thread: threads[thread][-1:])
            self._runs_by_thread = {thread: threads[thread] for thread in oldest_first[-REMEMBERED_THREADS:]}

    def run_of(self, number: int) -> Run:
        runs = self._runs_by_thread.get(node_numbers.range_of(number), ())
        place = bisect_right(runs, number, key=_first)
        return runs[place - 1] if place else _UNNOTED


class _Thread(threading.local):
    #: The number of the first node that has yet to be noted.
    unnoted: int | None = None


_thread = _Thread()
histories: WeakKeyDictionary[Runtime, History] = WeakKeyDictionary()
#: Whether any stream has been changed in this process. The guard is called for every node, so its test must be
#: this cheap.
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
    """Notes the nodes made so far whenever the current stream changes.

    The guard's calls are not enough: a custom function's node is numbered before its forward runs, and the
    forward may change stream before the guard is called.
    """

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
    """Record that this thread's nodes since the last call were made under the current streams."""
    first, number = _thread.unnoted, next_node_number()
    if first == number:
        return
    if first is None:
        # So far the thread has been on default streams.
        node_numbers.claim_range()
        number = next_node_number()
    else:
        runtime = current_runtime()
        history = histories.get(runtime)
        if history is not None:
            history.note(first, selection(runtime, replacement))
    _thread.unnoted = number
