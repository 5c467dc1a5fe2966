"""The locks and queues that pass order on still behave as the standard library's do."""

import _thread
import pickle
import queue
import threading

import npusim._simulation.simulation  # noqa: F401


def test_locks_are_instances_of_the_plain_types():
    assert isinstance(threading.Lock(), _thread.LockType)
    assert isinstance(threading.RLock(), _thread.RLock)
    assert isinstance(threading.Lock(), threading.Lock)
    assert isinstance(_thread.allocate_lock(), threading.Lock)
    assert not isinstance(threading.RLock(), threading.Lock)


def test_a_simple_queues_nowait_methods_do_not_call_a_subclass():
    class Polling(queue.SimpleQueue):
        def put(self, item):
            self.put_nowait(item)

        def get(self):
            return self.get_nowait()

    items = Polling()
    items.put(7)
    assert items.get() == 7


def test_a_pickled_factory_can_be_loaded_without_npusim():
    for factory in (threading.Lock, threading.RLock, queue.SimpleQueue):
        assert b"npusim" not in pickle.dumps(factory)
        assert pickle.loads(pickle.dumps(factory)) is factory
