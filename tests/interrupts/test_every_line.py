"""Wherever in the simulator a signal lands, it is raised, and the simulation goes on."""

import queue
import threading

import pytest

import npusim
from tests.interrupts.injection import interrupt_each_line
from tests.interrupts.steps import STEPS, check_simulation_survives


@pytest.mark.parametrize("step", STEPS)
def test_a_simulation_survives(step):
    with npusim.Simulation():
        check_simulation_survives(STEPS[step], npusim, npusim, "npu")


@pytest.fixture
def another_thread():
    """Locks pass order on only while there is one."""
    finished = threading.Event()
    thread = threading.Thread(target=finished.wait)
    with npusim.Simulation():
        thread.start()
        yield
        finished.set()
        thread.join()


@pytest.mark.parametrize("kind", ["Lock", "RLock", "Condition"])
def test_no_lock_is_left_held(another_thread, kind):
    lock = getattr(threading, kind)()

    def step():
        with lock:
            pass
        lock.acquire()
        try:
            len("a call")
        finally:
            lock.release()

    for line in interrupt_each_line(step):
        assert "unlocked" in repr(lock), line


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_no_item_is_lost(another_thread, kind):
    items = getattr(queue, kind)()
    for item in range(1000):
        items.put(item)
    taken = []
    for line in interrupt_each_line(lambda: taken.append(items.get())):
        assert taken == list(range(1000 - items.qsize())), line
