"""Simulated time as trio's clock. Host tasks sleep, time out and await the device on it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from math import inf, isinf

import trio

from npurt import DeadlockError, Runtime, Task
from npusim._simulation import deadlocks, trio_private

# Tasks that only yield to each other take no simulated time, so they would starve a sleeper for ever.
# After this many passes of trio's loop at one instant, each further pass costs about what it really does.
_FREE_PASSES = 1000
_PASS_NS = 10_000


class SimulatedClock(trio.abc.Clock):
    """Jumps when no host task can run: to the next deadline, or to the end of an awaited device task."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # The parked host tasks, each with the device task that it awaits.
        self.parked: dict[trio.lowlevel.Task, Task] = {}
        self._idle = False

    def start_clock(self) -> None:
        trio.lowlevel.add_instrument(_LoopWatcher(self))

    def current_time(self) -> float:
        return self.runtime.host.now / 1e9

    def deadline_to_sleep_time(self, deadline: float) -> float:
        # trio asks only when no task is runnable.
        if self._wake(self._is_past) or deadline <= self.current_time():
            return 0
        if _thread_is_running() or trio_private.awaits_idleness():
            return inf
        if not self._idle:
            self._idle = True  # One more pass, so that I/O which is ready beats a timeout.
            return 0
        if isinf(deadline) and not self.parked:
            return deadlocks.wait_or_report()
        try:
            self.runtime.waits.sleep(list(self.parked.values()), _nanoseconds(deadline))
        except DeadlockError as error:
            # Raised here, inside trio's own loop, it would count as a bug in trio.
            trio_private.raise_in(next(iter(self.parked)), error)
        self._wake(self._is_past)
        return 0

    def _is_past(self, task: Task) -> bool:
        return task.done and task.end <= self.runtime.host.now

    def _wake(self, has_ended: Callable[[Task], bool]) -> bool:
        """Reschedule the host tasks whose device tasks have ended."""
        runtime = self.runtime
        with runtime.lock:
            runtime.schedule.run_due_tasks()
            due = [host for host, task in self.parked.items() if has_ended(task)]
        for host in due:
            del self.parked[host]
            trio.lowlevel.reschedule(host)
        return bool(due)


class _LoopWatcher(trio.abc.Instrument):
    """Ties one `trio.run` to the clock."""

    def __init__(self, clock: SimulatedClock) -> None:
        self._clock = clock
        self._instant = self._passes = 0
        self._order = trio_private.order_tasks_with(clock.runtime.schedule.shuffle)
        self._order.__enter__()
        clock.runtime.host.next_deadline = self._next_deadline

    def after_run(self) -> None:
        self._clock.runtime.host.next_deadline = lambda: inf
        self._order.__exit__(None, None, None)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._clock._idle = False

    def before_io_wait(self, timeout: float) -> None:
        clock, runtime = self._clock, self._clock.runtime
        self._passes = self._passes + 1 if runtime.host.now == self._instant else 0
        if self._passes > _FREE_PASSES and not timeout and not _thread_is_running():
            with runtime.lock:
                runtime.host.now += _PASS_NS
                for task in clock.parked.values():
                    runtime.schedule.poll(task)
        self._instant = runtime.host.now
        if clock.parked and not timeout and trio.lowlevel.current_statistics().tasks_runnable:
            clock._wake(runtime.schedule.has_ended)

    def _next_deadline(self) -> float:
        if not trio.lowlevel.in_trio_run():
            return inf
        clock = self._clock
        return _nanoseconds(
            clock.current_time() + trio.lowlevel.current_statistics().seconds_to_next_deadline
        )


def _nanoseconds(seconds: float) -> float:
    """The first nanosecond at which the clock reads at least `seconds`."""
    if isinf(seconds):
        return seconds
    nearest = round(seconds * 1e9)
    while nearest / 1e9 < seconds:
        nearest += 1 + (nearest >> 53)
    return nearest


def _thread_is_running() -> bool:
    """Whether a task waits for a `to_thread` call, other than one that has called back into trio."""
    if not trio_private.has_worker_threads():
        return False
    to_thread, parked = trio.to_thread.run_sync.__code__, trio.lowlevel.wait_task_rescheduled.__code__
    return any(
        (to_thread, parked) in pairwise(frame.f_code for frame, _ in task.iter_await_frames())
        for task in deadlocks.host_tasks()
    )
