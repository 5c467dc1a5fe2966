"""Host tasks that can never wake: telling that they cannot, and saying who waits for what."""

from __future__ import annotations

import linecache
import threading
from collections.abc import Iterator
from math import inf
from types import FrameType

import trio
from trio.lowlevel import Task

from npurt import DeadlockError
from npusim._simulation import trio_private

# A thread that could wake a task may end without doing so, and nothing tells trio that it has.
_LOOK_AGAIN_SECONDS = 0.1


def host_tasks() -> list[Task]:
    """The program's tasks, oldest first."""
    root = trio.lowlevel.current_root_task()
    tasks = [root] if root else []
    for task in tasks:
        tasks += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return sorted((task for task in tasks if not trio_private.is_trios_own(task)), key=trio_private.age)


def wait_or_report() -> float:
    """Call this when no task can run, sleeps or awaits the device. Returns the real seconds to wait.

    If nothing outside trio can wake a task either, one of them gets a DeadlockError where it waits.
    """
    tasks = host_tasks()
    if trio_private.is_guest() or _awaits_io() or any(map(_awaits_signal, tasks)):
        return inf
    if trio_private.token_is_held() and threading.active_count() > 1:
        return _LOOK_AGAIN_SECONDS
    lines = (f"\n  {line}" for task in tasks for line in _describe(task))
    error = DeadlockError(f"every host task waits, and nothing is left that could wake one{''.join(lines)}")
    # Not a parent first: it would only cancel its children, and they may be shielded.
    candidates = sorted(tasks, key=_awaits_children)
    return 0 if any(trio_private.raise_in(task, error) for task in candidates) else inf


def _awaits_io() -> bool:
    statistics = trio.lowlevel.current_statistics().io_statistics
    counts = (getattr(statistics, name) for name in dir(statistics) if name.startswith("tasks_waiting"))
    return sum(counts) > 1  # Trio always has one task reading its wake-up socket.


def _frames(task: Task) -> Iterator[FrameType]:
    return (frame for frame, _ in task.iter_await_frames())


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _awaits_signal(task: Task) -> bool:
    return any(frame.f_code.co_qualname.startswith("SignalReceiver.") for frame in _frames(task))


def _awaits_children(task: Task) -> bool:
    return any(frame.f_code.co_qualname.startswith("NurseryManager.") for frame in _frames(task))


def _describe(task: Task) -> Iterator[str]:
    frames = list(task.iter_await_frames())
    own = [index for index, (frame, _) in enumerate(frames) if _package(frame) not in ("trio", "contextlib")]
    awaited = frames[own[-1] + 1 :] if own else frames
    what = _awaited(task, [frame for frame, _ in awaited])
    if not own:
        yield f"{task.name} waits for {what}"
        return
    frame, line = frames[own[-1]]
    yield f"{task.name} waits at {frame.f_code.co_filename}:{line} for {what}"
    if source := linecache.getline(frame.f_code.co_filename, line).strip():
        yield f"    {source}"


def _awaited(task: Task, frames: list[FrameType]) -> str:
    """`frames` are trio's own, from the call that the program made."""
    if _awaits_children(task):
        children = sorted(task.child_nurseries[-1].child_tasks, key=trio_private.age)
        return f"its children: {', '.join(child.name for child in children)}"
    if not frames:
        return "a wake-up"
    primitive = frames[0].f_locals.get("self")
    if isinstance(primitive, trio.Lock | trio.StrictFIFOLock) and (owner := primitive.statistics().owner):
        return f"a {type(primitive).__name__} that {owner.name} holds"
    if isinstance(primitive, trio.Event):
        return "an Event to be set"
    if isinstance(primitive, trio.MemoryReceiveChannel):
        return "a value from an empty channel"
    if isinstance(primitive, trio.MemorySendChannel):
        return "room in a full channel"
    return f"{frames[0].f_code.co_name}()" if primitive is None else f"a {type(primitive).__name__}"
