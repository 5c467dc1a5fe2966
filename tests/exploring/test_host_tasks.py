import itertools
import os
import signal
import threading
import time

import pytest
import trio

import npusim
from npusim.exploring import replay


def results(exploration):
    return {outcome.error or outcome.value for outcome in exploration.outcomes}


def kernel(seconds):
    """A new stream with one task that takes this long."""
    with npusim.stream(npusim.Stream()):
        npusim.launch(lambda: None, duration=seconds, pure=True)
        return npusim.current_stream()


@pytest.mark.parametrize("start", [None, trio.run, lambda main: main()], ids=["async", "trio.run", "lambda"])
def test_every_order_of_host_tasks_is_run_once(start):
    async def main():
        order = []

        async def note(name):
            order.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(note, name)
        return tuple(order)

    program = main if start is None else lambda: start(main)
    found = npusim.explore(program)
    assert results(found) == set(itertools.permutations("abc")) and found.complete
    for outcome in found.outcomes:
        assert replay(program, outcome.token).value == outcome.value
    assert results(npusim.explore(program, strategy="pct", schedules=100)) == results(found)


def test_waits_for_independent_streams_end_in_either_order():
    async def program():
        order = []

        async def wait(name, stream):
            await npusim.wait(stream)
            order.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait, "slow", kernel(1))
            nursery.start_soon(wait, "quick", kernel(1e-6))
        return tuple(order)

    found = npusim.explore(program)
    assert results(found) == {("quick", "slow"), ("slow", "quick")} and found.complete


@pytest.mark.parametrize("polls", [False, True])
@pytest.mark.parametrize(("limit", "expected"), [(1e-4, {True}), (0.002, {True, False}), (5, {False})])
def test_only_a_deadline_near_the_end_of_a_task_races_with_it(limit, expected, polls):
    async def program():
        stream = kernel(0.001)
        with trio.move_on_after(limit) as scope:
            if not polls:
                await npusim.wait(stream)
            while not stream.query():
                await trio.sleep(limit / 4)
            await trio.lowlevel.checkpoint()
        return scope.cancelled_caught

    assert results(npusim.explore(program)) == expected


def test_a_heartbeat_does_not_starve_a_wait():
    async def program():
        async def beat():
            while True:
                await trio.sleep(1e-6)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(beat)
            await npusim.wait(kernel(1e-5))
            nursery.cancel_scope.cancel()
        return "done"

    assert results(npusim.explore(program, schedules=30)) == {"done"}


async def opposite_locks(pause):
    first, second = trio.Lock(), trio.Lock()

    async def take(outer, inner, delay):
        for _ in range(delay):
            await trio.lowlevel.checkpoint()
        async with outer, inner:
            pass

    async with trio.open_nursery() as nursery:
        nursery.start_soon(take, first, second, 0, name="loader")
        nursery.start_soon(take, second, first, pause, name="trainer")


def test_a_deadlock_says_who_waits_for_what():
    with npusim.Simulation(), pytest.raises(npusim.DeadlockError) as raised:
        npusim.run(opposite_locks, 0)
    text = str(raised.value)
    assert "for its children: loader, trainer" in text and "async with outer, inner:" in text
    assert f"loader waits at {__file__}:" in text
    assert "for a Lock that trainer holds" in text and "for a Lock that loader holds" in text


def test_a_deadlock_in_some_orders_is_one_of_the_outcomes():
    found = npusim.explore(lambda: npusim.run(opposite_locks, 1))
    assert {outcome.error.partition(":")[0] for outcome in found.outcomes} == {"", "DeadlockError"}


async def shielded_forever():
    async def child():
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(child)
        nursery.cancel_scope.cancel()


async def after_a_thread_and_the_device():
    await trio.to_thread.run_sync(time.sleep, 0.01)
    await npusim.wait(kernel(1))
    await trio.Event().wait()


@pytest.mark.parametrize(
    ("wait", "words"),
    [
        (shielded_forever, r"for sleep_forever\(\)"),
        (after_a_thread_and_the_device, "for an Event to be set"),
        (lambda: trio.open_memory_channel(0)[1].receive(), "a value from an empty channel"),
        (lambda: trio.open_memory_channel(0)[0].send(1), "room in a full channel"),
        (lambda: trio.Semaphore(0).acquire(), "for a Semaphore"),
    ],
)
def test_each_kind_of_endless_wait_is_named(wait, words):
    with npusim.Simulation() as simulation:
        with pytest.raises(npusim.DeadlockError, match=words):
            npusim.run(wait)
        npusim.run(trio.sleep, 1)
    assert simulation.now >= 1


async def woken_by_a_thread():
    event, token = trio.Event(), trio.lowlevel.current_trio_token()
    threading.Timer(0.05, token.run_sync_soon, [event.set]).start()
    await event.wait()


async def woken_by_a_pipe():
    reader, writer = os.pipe()
    threading.Timer(0.05, os.close, [writer]).start()
    await trio.lowlevel.wait_readable(reader)
    os.close(reader)


async def woken_by_a_signal():
    with trio.open_signal_receiver(signal.SIGALRM) as signals:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        await anext(signals)


@pytest.mark.parametrize("wait", [woken_by_a_thread, woken_by_a_pipe, woken_by_a_signal])
def test_a_wait_that_something_outside_can_end_is_no_deadlock(wait):
    if wait is woken_by_a_signal and threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    with npusim.Simulation() as simulation:
        npusim.run(wait)
    assert simulation.now == 0


def test_a_thread_that_ends_without_waking_anyone_leaves_a_deadlock():
    async def program():
        threading.Timer(0.05, id, [trio.lowlevel.current_trio_token()]).start()
        await trio.Event().wait()

    with npusim.Simulation(), pytest.raises(npusim.DeadlockError):
        npusim.run(program)
