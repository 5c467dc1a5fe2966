"""Makes Python's locks, queues and threads pass order, and simulated time, from one thread to the next."""

from __future__ import annotations

import _thread
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from npurt import HandOver, hand_overs
from npusim import _patches

_PlainSimpleQueue = queue.SimpleQueue


class Lock:
    """As `threading.Lock`."""

    __slots__ = ("__weakref__", "_lock", "_released")
    _make_plain_lock: Callable[[], Any] = _thread.allocate_lock

    def __init__(self) -> None:
        self._lock = self._make_plain_lock()
        self._released: HandOver = {}

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        acquired: bool = self._lock.acquire(blocking, timeout)
        if acquired and self._released:
            hand_overs.receive(self._released)
        return acquired

    __enter__ = acquire

    def release(self) -> None:
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        try:
            # With no other thread there is nobody to tell, and any later one is told at its start.
            if _thread._count():
                self._released = hand_overs.send()
        finally:
            self._lock.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __reduce__(self) -> Any:
        return self._lock.__reduce_ex__(2)  # It raises, as a lock cannot be pickled or copied.

    def __repr__(self) -> str:
        return repr(self._lock)


class RLock(Lock):
    """As `threading.RLock`. A condition calls the two private methods as it waits."""

    __slots__ = ()
    _make_plain_lock = _thread.RLock

    def _release_save(self) -> object:
        self._released = hand_overs.send()
        return self._lock._release_save()

    def _acquire_restore(self, state: object) -> None:
        self._lock._acquire_restore(state)
        hand_overs.receive(self._released)


class _Items:
    """The hand-over of each item in a queue. They are found by the item, as a queue may change their order."""

    def __init__(self) -> None:
        self._by_item: dict[int, deque[HandOver]] = {}
        self._lock = _thread.RLock()
        # By thread, its newest `task_done`.
        self.done: dict[int, HandOver] = {}
        # For a bounded queue: by the number of each `get`, what its thread knew as it made the call.
        self._takers: dict[int, HandOver] = {}
        self._puts = 0
        self._gets = 0

    def put(self, item: object, put: Callable[[], None]) -> None:
        hand_over = hand_overs.send()
        with self._lock:
            self._by_item.setdefault(id(item), deque()).append(hand_over)
        try:
            put()
        except queue.Full:
            self._take(item, deque.pop)
            raise

    def note_taking(self) -> None:
        self._takers[self._gets] = hand_overs.send()

    def found_room(self, size: int) -> None:
        """A bounded queue had room only because an earlier item had been taken, so that `get` orders this `put`."""
        with self._lock:
            hand_over = self._takers.pop(self._puts - size, {})
            self._puts += 1
        hand_overs.receive(hand_over)

    def got(self, item: object) -> None:
        self._gets += 1
        hand_overs.receive(self._take(item, deque.popleft))

    def _take(self, item: object, from_one_end: Callable[[deque[HandOver]], HandOver]) -> HandOver:
        with self._lock:
            waiting = self._by_item.get(id(item))
            if not waiting:
                return {}
            if len(waiting) == 1:
                del self._by_item[id(item)]
            return from_one_end(waiting)


class SimpleQueue(_PlainSimpleQueue):  # type: ignore[type-arg]
    """As `queue.SimpleQueue`, which thread pools use. It keeps each item's hand-over beside it."""

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put((item, hand_overs.send()))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item, hand_over = super().get(block, timeout)
        hand_overs.receive(hand_over)
        return item

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get_nowait(self) -> Any:
        return self.get(block=False)


@cache
def install() -> None:
    _patches.replace("threading.Lock", Lock)
    _patches.replace("threading.RLock", RLock)
    _patches.replace("queue.SimpleQueue", SimpleQueue)
    _follow_threads()
    _follow_queues()

    @_patches.wrap("logging.Handler.createLock")
    def create_lock(original: Callable[..., None], handler: logging.Handler) -> None:
        original(handler)
        if isinstance(handler.lock, Lock):
            handler.lock = handler.lock._lock


def _follow_threads() -> None:
    @_patches.wrap("threading.Thread.start")
    def start(original: Callable[..., None], thread: Any) -> None:
        thread._npusim_started = hand_overs.send()
        original(thread)

    @_patches.wrap("threading.Thread._bootstrap_inner")
    def bootstrap(original: Callable[..., None], thread: Any) -> None:
        hand_overs.receive(vars(thread).pop("_npusim_started", {}))
        original(thread)

    @_patches.wrap("threading.Thread._delete")
    def end(original: Callable[..., None], thread: Any) -> None:
        thread._npusim_ended = hand_overs.send()
        original(thread)

    @_patches.wrap("threading.Thread.join")
    def join(original: Callable[..., None], thread: Any, timeout: float | None = None) -> None:
        original(thread, timeout)
        hand_overs.receive(getattr(thread, "_npusim_ended", {}))

    @_patches.wrap("threading.Thread.is_alive")
    def is_alive(original: Callable[..., bool], thread: Any) -> bool:
        alive = original(thread)
        if not alive:
            hand_overs.receive(getattr(thread, "_npusim_ended", {}))
        return alive


def _items_of(a_queue: object) -> _Items:
    """A queue may be older than the patches."""
    items: _Items = vars(a_queue).get("_npusim_items") or vars(a_queue).setdefault("_npusim_items", _Items())
    return items


def _follow_queues() -> None:
    @_patches.wrap("queue.Queue.__init__")
    def init(original: Callable[..., None], self: Any, maxsize: int = 0) -> None:
        original(self, maxsize)
        self.mutex = _thread.allocate_lock()
        for name in ("not_empty", "not_full", "all_tasks_done"):
            setattr(self, name, threading.Condition(self.mutex))

    @_patches.wrap("queue.Queue.put")
    def put(original: Callable[..., None], self: Any, item: Any, *args: Any, **options: Any) -> None:
        _items_of(self).put(item, lambda: original(self, item, *args, **options))
        if self.maxsize > 0:
            _items_of(self).found_room(self.maxsize)

    @_patches.wrap("queue.Queue.get")
    def get(original: Callable[..., Any], self: Any, *args: Any, **options: Any) -> Any:
        if self.maxsize > 0:
            _items_of(self).note_taking()
        item = original(self, *args, **options)
        _items_of(self).got(item)
        return item

    @_patches.wrap("queue.Queue.task_done")
    def task_done(original: Callable[..., None], self: Any) -> None:
        _items_of(self).done[threading.get_ident()] = hand_overs.send()
        original(self)

    @_patches.wrap("queue.Queue.join")
    def join(original: Callable[..., None], self: Any) -> None:
        original(self)
        for hand_over in list(_items_of(self).done.values()):
            hand_overs.receive(hand_over)


def follow_trios_threads() -> None:
    """Call this once trio has been imported."""

    def after_caller(function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, for another thread to call once the calling thread has got this far."""
        hand_over = hand_overs.send()

        def ordered(*args: Any) -> Any:
            hand_overs.receive(hand_over)
            return function(*args)

        return ordered

    @_patches.wrap("trio._core._thread_cache.ThreadCache.start_thread_soon")
    def start_thread_soon(
        original: Callable[..., None], self: Any, fn: Any, *args: Any, **options: Any
    ) -> None:
        original(self, after_caller(fn), *args, **options)

    @_patches.wrap("trio.lowlevel.TrioToken.run_sync_soon")
    def run_sync_soon(
        original: Callable[..., None], self: Any, sync_fn: Any, *args: Any, idempotent: bool = False
    ) -> None:
        # Idempotent calls are told apart by their function.
        original(self, sync_fn if idempotent else after_caller(sync_fn), *args, idempotent=idempotent)
