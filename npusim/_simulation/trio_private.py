"""Every use of trio's private names. tests/exploring/test_canaries.py checks how each behaves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, NoReturn

from trio import _threads
from trio._core import _entry_queue, _run

from npurt import new_lock
from npusim import _patches

Shuffle = Callable[[list[Any]], None]

# By thread. Trio is patched while any thread has one.
_shuffles: dict[int, Shuffle] = {}
_patches_in_force = ExitStack()
_lock = new_lock()


class _PerThreadRandom:
    """Stands in for the random generator that trio shuffles tasks with, which all threads share."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def shuffle(self, batch: list[Any]) -> None:
        shuffle = _shuffles.get(get_ident())
        if shuffle is None:
            self._original.shuffle(batch)
        elif len(batch) > 1:
            # Trio's own tasks go first. Their place among the program's is nothing that it could observe.
            programs = [task for task in batch if not is_trios_own(task)]
            shuffle(programs)
            batch[:] = programs + [task for task in batch if is_trios_own(task)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextmanager
def order_tasks_with(shuffle: Shuffle) -> Iterator[None]:
    """Have this thread's trio sort each batch of runnable tasks by age, and then pass it to `shuffle`."""
    with _lock:
        if not _shuffles:
            _patch_trio()
        outer = _shuffles.get(get_ident())
        _shuffles[get_ident()] = shuffle
    try:
        yield
    finally:
        with _lock:
            if outer is None:
                del _shuffles[get_ident()]
            else:
                _shuffles[get_ident()] = outer
            if not _shuffles:
                _patches_in_force.close()


def _patch_trio() -> None:
    _patches_in_force.enter_context(_patches.replaced("trio._core._run._r", _PerThreadRandom(_run._r)))
    _patches_in_force.enter_context(
        _patches.replaced("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True)
    )


def has_worker_threads() -> bool:
    """What `trio.testing.active_thread_count` tells, without importing the test helpers."""
    variable: Any = _threads._active_threads_local
    counter = variable.get(None)
    return counter is not None and counter.count > 0


def awaits_idleness() -> bool:
    """Whether a task is in `wait_all_tasks_blocked`, which must return before the clock jumps."""
    return bool(_run.GLOBAL_RUN_CONTEXT.runner.waiting_for_idle)


def is_trios_own(task: _run.Task) -> bool:
    """Whether it is the root task, or the one that takes calls from other threads."""
    return task.parent_nursery is None or task.coro.cr_code is _entry_queue.EntryQueue.task.__code__


def age(task: _run.Task) -> int:
    """A number that rises in the order in which tasks were started."""
    return task._counter


def is_guest() -> bool:
    """Whether trio runs inside another event loop, which may wake a task at any time."""
    return _run.GLOBAL_RUN_CONTEXT.runner.is_guest


def token_is_held() -> bool:
    """Whether anything has this run's token, without which no thread or signal can wake a task."""
    runner = _run.GLOBAL_RUN_CONTEXT.runner
    # The runner has one reference, and the call another.
    return runner.trio_token is not None and sys.getrefcount(runner.trio_token) > 2


def raise_in(task: _run.Task, error: Exception) -> bool:
    """End a task's wait with an error, as trio delivers Ctrl-C. Returns whether the wait could be ended."""

    def raise_error() -> NoReturn:
        raise error

    if task._abort_func is not None:
        task._attempt_abort(raise_error)
    return task._next_send_fn is not None
