"""What following threads costs: a lock, a queue's item, and a wait while other threads exist."""

import _thread
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import Row, best_seconds, show

import npusim

COUNT = 5000


def locking(make: Callable[[], threading.Lock]) -> None:
    lock = make()
    for _ in range(COUNT):
        with lock:
            pass


def waiting(x: npusim.Tensor, between: Callable[[], object]) -> None:
    for _ in range(COUNT):
        between()
        x.item()


def measure() -> Iterator[Row]:
    def microseconds(*works: Callable[[], object]) -> list[float]:
        return [seconds / COUNT * 1e6 for seconds in best_seconds(*works, rounds=3)]

    with npusim.Simulation(profile="cuda-h100"):
        x = npusim.ones(1, device="npu")
        locks = partial(locking, threading.Lock), partial(locking, _thread.allocate_lock)
        ours, plain = microseconds(*locks)
        yield Row("a lock, with one thread", ours, "a plain lock", plain, "µs")
        (alone,) = microseconds(partial(waiting, x, lambda: None))
        items = queue.Queue()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: list(iter(items.get, None)))
            ours, plain = microseconds(*locks)
            idle, woken = microseconds(
                partial(waiting, x, lambda: None), partial(waiting, x, partial(items.put, 1))
            )
            items.put(None)
        yield Row("a lock, with two threads", ours, "a plain lock", plain, "µs")
        yield Row("item() beside an idle thread", idle, "with one thread", alone, "µs")
        yield Row("a queue's put and then item()", woken, "item() with one thread", alone, "µs")


if __name__ == "__main__":
    show(measure())
