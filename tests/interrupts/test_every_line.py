"""Wherever in the simulator a signal lands, it is raised, and the simulation goes on."""

import queue
import sys
import threading

import pytest

import npusim
from tests.interrupts.injection import interrupt_each_line


@pytest.fixture(params=["native", "torch"])
def front_end(request):
    """The module of tensors, the module of streams, and the device."""
    if request.param == "native":
        return npusim, npusim, "npu"
    torch = pytest.importorskip("torch")
    from npusim.torch import install

    install("cuda")
    return torch, torch.cuda, "cuda"


def operators(api, streams, x, pinned):
    (x * 2).sum().item()


def stream_blocks(api, streams, x, pinned):
    side = streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        x.mul(2).record_stream(streams.default_stream())


def events(api, streams, x, pinned):
    event = streams.Event()
    event.record()
    event.query()
    event.synchronize()


def pinned_copies(api, streams, x, pinned):
    pinned.copy_(x, non_blocking=True)
    x.copy_(pinned, non_blocking=True)


def frees(api, streams, x, pinned):
    x.clone()
    streams.empty_cache()


def inner_simulation(api, streams, x, pinned):
    with npusim.Simulation():
        pass


@pytest.mark.parametrize("step", [operators, stream_blocks, events, pinned_copies, frees, inner_simulation])
def test_a_simulation_survives(front_end, step):
    api, streams, device = front_end
    with npusim.Simulation() as simulation:
        x = api.ones(4, device=device)
        pinned = api.ones(4).pin_memory()
        for line in interrupt_each_line(lambda: step(api, streams, x, pinned)):
            assert npusim.current_simulation() is simulation, line
            assert streams.current_stream() == streams.default_stream(), line
            streams.synchronize()
            assert (x * 3).sum().item() == 12, line
            assert sys.getprofile() is None
        assert not [finding for finding in simulation.findings if finding.severity == "error"]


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
