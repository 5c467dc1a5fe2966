"""Real signals end calls that would otherwise go on for long."""

import asyncio
import queue
import signal
import sys
import threading
import time

import pytest
import trio

import npusim
from npusim._simulation import safe_points
from tests.interrupts.injection import Interrupt, interrupt

LONG_SECONDS = 20


@pytest.fixture(autouse=True)
def handler(monkeypatch):
    # Each test has to pass through a place that is safe.
    monkeypatch.setattr(safe_points, "LAST_RESORT", 2 * LONG_SECONDS)
    old = signal.signal(signal.SIGUSR1, interrupt)
    yield
    signal.signal(signal.SIGUSR1, old)


def signal_soon():
    threading.Timer(0.02, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()


def wait_for_a_lock():
    lock = threading.Lock()
    with lock:
        lock.acquire(timeout=LONG_SECONDS)


def wait_for_room():
    full = queue.Queue(1)
    full.put(1)
    full.put(2, timeout=LONG_SECONDS)


def wait_on_a_condition():
    condition = threading.Condition()
    with condition:
        condition.wait(LONG_SECONDS)


async def sleep_in_trio():
    time.sleep(LONG_SECONDS)


@pytest.mark.parametrize(
    "block",
    [
        wait_for_a_lock,
        wait_for_room,
        wait_on_a_condition,
        lambda: queue.Queue().get(timeout=LONG_SECONDS),
        lambda: queue.SimpleQueue().get(timeout=LONG_SECONDS),
        lambda: threading.Event().wait(LONG_SECONDS),
        lambda: npusim.run(sleep_in_trio),
    ],
)
def test_a_blocked_thread_is_interrupted_with_no_patience(monkeypatch, block):
    monkeypatch.setattr(safe_points, "IN_A_LONG_CALL", 2 * LONG_SECONDS)
    with npusim.Simulation(), pytest.raises(Interrupt):
        signal_soon()
        block()


def test_a_long_kernel_is_interrupted():
    ended = []

    def kernel():
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(LONG_SECONDS)
        ended.append(True)

    with npusim.Simulation():
        with pytest.raises(Interrupt):
            npusim.launch(kernel)
            npusim.synchronize()
        assert not ended
        assert npusim.ones(4, device="npu").sum().item() == 4


@pytest.mark.parametrize("schedule", ["timed", "lazy"])
def test_a_long_wait_is_interrupted_between_two_tasks(monkeypatch, schedule):
    monkeypatch.setattr(safe_points, "IN_A_LONG_CALL", 0)
    monkeypatch.setattr(safe_points, "IN_A_USERS_KERNEL", LONG_SECONDS)
    ended = []

    def kernel():
        if len(ended) == 2:
            signal.raise_signal(signal.SIGUSR1)
        ended.append(True)

    with npusim.Simulation(schedule=schedule):
        for _ in range(10):
            npusim.launch(kernel, duration=1)
        with pytest.raises(Interrupt):
            npusim.synchronize()
        assert len(ended) == 3
        npusim.synchronize()
        assert len(ended) == 10


def test_a_programs_profile_function_is_kept():
    def profile(frame, event, argument):
        pass

    with npusim.Simulation(schedule="eager"):
        sys.setprofile(profile)
        try:
            with pytest.raises(Interrupt):
                npusim.launch(lambda: signal.raise_signal(signal.SIGUSR1))
                time.sleep(LONG_SECONDS)
            assert sys.getprofile() is profile
        finally:
            sys.setprofile(None)


def test_asyncio_hears_of_a_signal_once():
    heard = []

    def kernel():
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.12)

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.append, True)
        npusim.launch(kernel)
        npusim.synchronize()
        await asyncio.sleep(0.01)

    with npusim.Simulation():
        asyncio.run(main())
    assert heard == [True]


def test_trio_still_takes_charge_of_ctrl_c():
    async def main():
        npusim.launch(lambda: signal.raise_signal(signal.SIGINT), duration=1)
        await npusim.wait(npusim.current_stream())
        await trio.sleep(1)

    with npusim.Simulation():
        with pytest.raises(KeyboardInterrupt):
            npusim.run(main)
        assert npusim.ones(4, device="npu").sum().item() == 4
