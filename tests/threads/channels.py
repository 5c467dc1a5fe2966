"""Ways for one thread to tell another to go on. Each function returns a `tell` and a `hear`, for one use."""

import concurrent.futures
import os
import queue
import socket
import threading
import time
from collections import deque


def through_queue(kind):
    def make():
        items = getattr(queue, kind)()
        return lambda: items.put(1), items.get

    return make


def through_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock.release, lock.acquire


def through_flag_under(kind):
    def make():
        lock, flag = getattr(threading, kind)(), []

        def tell():
            with lock:
                flag.append(True)

        def hear():
            while True:
                with lock:
                    if flag:
                        return
                time.sleep(0.0005)

        return tell, hear

    return make


def through_condition():
    condition, flag = threading.Condition(), []

    def tell():
        with condition:
            flag.append(True)
            condition.notify()

    def hear():
        with condition:
            condition.wait_for(lambda: flag)

    return tell, hear


def through_event():
    event = threading.Event()
    return event.set, event.wait


def through_polled_event():
    event = threading.Event()

    def hear():
        while not event.is_set():
            time.sleep(0.0005)

    return event.set, hear


def through_semaphore():
    semaphore = threading.Semaphore(0)
    return semaphore.release, semaphore.acquire


def through_barrier():
    barrier = threading.Barrier(2)
    return barrier.wait, barrier.wait


def through_future():
    future = concurrent.futures.Future()
    return lambda: future.set_result(1), future.result


def through_task_done():
    items = queue.Queue()
    items.put(1)
    return lambda: (items.get(), items.task_done()), items.join


def through_room_in_a_queue():
    items = queue.Queue(1)
    items.put(1)
    return items.get, lambda: items.put(2)


def through_polled_flag(pause):
    def make():
        flag = deque()

        def hear():
            while not flag:
                pause()

        return lambda: flag.append(True), hear

    return make


def through_pipe():
    reading, writing = os.pipe()
    return (
        lambda: (os.write(writing, b"x"), os.close(writing)),
        lambda: (os.read(reading, 1), os.close(reading)),
    )


def through_socket():
    one, other = socket.socketpair()
    return lambda: (one.send(b"x"), one.close()), lambda: (other.recv(1), other.close())


SEEN = {
    **{kind: through_queue(kind) for kind in ("Queue", "LifoQueue", "PriorityQueue", "SimpleQueue")},
    "lock": through_lock,
    "flag under a Lock": through_flag_under("Lock"),
    "flag under an RLock": through_flag_under("RLock"),
    "condition": through_condition,
    "event": through_event,
    "flag that is an event": through_polled_event,
    "semaphore": through_semaphore,
    "barrier": through_barrier,
    "future": through_future,
    "task_done": through_task_done,
    "room in a queue": through_room_in_a_queue,
}
UNSEEN = {
    "flag and sleep": through_polled_flag(lambda: time.sleep(0.001)),
    "flag and a timed wait": through_polled_flag(lambda: threading.Event().wait(0.001)),
    "flag and no pause": through_polled_flag(lambda: None),
    "pipe": through_pipe,
    "socket": through_socket,
}
