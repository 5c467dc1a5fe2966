"""Each fails if a private name of trio that npusim relies on goes or changes its meaning."""

import threading

import pytest
import trio
import trio.testing

from npusim._simulation import clock, deadlocks, trio_private


@pytest.mark.parametrize(("shuffle", "expected"), [(lambda batch: None, "abcdef"), (list.reverse, "fedcba")])
def test_a_batch_is_sorted_by_age_and_stepped_from_its_end(shuffle, expected):
    order = []

    async def note(name):
        order.append(name)

    async def main():
        async with trio.open_nursery() as nursery:
            for name in "abcdef":
                nursery.start_soon(note, name)

    def oldest_last(batch):
        batch.sort(key=trio_private.age, reverse=True)
        shuffle(batch)

    before = trio._core._run._r
    with trio_private.order_tasks_with(oldest_last):
        with trio_private.order_tasks_with(list.clear):
            pass
        trio.run(main)
    assert "".join(order) == expected and trio._core._run._r is before


def test_trios_own_tasks_are_told_from_the_programs():
    async def main():
        assert deadlocks.host_tasks() == [trio.lowlevel.current_task()]
        assert not trio_private.is_guest() and not deadlocks._awaits_io()

    trio.run(main)


def test_a_worker_thread_shows():
    async def main():
        release = threading.Event()
        assert not trio_private.has_worker_threads()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, release.wait, 60)
            await trio.testing.wait_all_tasks_blocked()
            seen = trio_private.has_worker_threads(), clock._thread_is_running()
            release.set()
        assert seen == (True, True) and not trio_private.has_worker_threads()

    trio.run(main)


def test_a_wait_for_idleness_shows():
    async def main():
        assert not trio_private.awaits_idleness()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.testing.wait_all_tasks_blocked)
            for _ in range(2):
                await trio.lowlevel.checkpoint()
            assert trio_private.awaits_idleness()

    trio.run(main)


def test_a_held_token_shows():
    async def main():
        token = trio.lowlevel.current_trio_token()
        assert trio_private.token_is_held()
        del token
        assert not trio_private.token_is_held()

    trio.run(main)


def test_an_error_ends_a_wait():
    async def sleeper():
        with pytest.raises(KeyError):
            await trio.sleep_forever()

    async def main():
        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(sleeper)
                await trio.testing.wait_all_tasks_blocked()
                assert trio_private.raise_in(*nursery.child_tasks, KeyError())

    trio.run(main)
