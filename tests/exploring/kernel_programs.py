"""Programs with `launch` kernels, for which version 1 tokens are stored. A change here would void those."""

from functools import partial

import numpy as np

import npusim


def on_new_stream(kernel, **options):
    with npusim.stream(npusim.Stream()):
        npusim.launch(kernel, **options)


def cells(count):
    made = [npusim.zeros(1, dtype=npusim.int64, device="npu") for _ in range(count)]
    npusim.synchronize()
    return made


def pure_with_writes():
    (digits,) = cells(1)
    for digit in (1, 2, 3):
        on_new_stream(lambda x, digit=digit: np.copyto(x, x * 10 + digit), writes=[digits])
    npusim.synchronize()
    return digits.item()


def pure_without_writes():
    answers = []
    for _ in range(2):
        with npusim.stream(npusim.Stream()):
            npusim.launch(lambda: None, duration=1)
            answers.append(npusim.current_stream().query())
    return answers


def printing():
    for name in "abc":
        on_new_stream(lambda name=name: print(name))
    print("host")


def appending_with_writes():
    order, made = [], cells(3)
    for index, cell in enumerate(made):
        on_new_stream(lambda out, index=index: order.append(index), writes=[cell])
    npusim.synchronize()
    return order


def appending_beside_a_race():
    order, (digits,) = [], cells(1)
    for digit in (1, 2):
        on_new_stream(lambda x, digit=digit: np.copyto(x, x * 10 + digit), writes=[digits])
        on_new_stream(partial(order.append, digit))
    npusim.synchronize()
    return order, digits.item()


def idle_and_appending_on_one_line():
    order = []
    for kernel in (
        lambda: None,
        lambda: order.append("a"),
        lambda: None,
        lambda: order.append("b"),
        lambda: order.append("c"),
    ):
        on_new_stream(kernel)
    npusim.synchronize()
    return order


def every_sort():
    order, table, (first, second, third) = [], [1, 2], cells(3)
    last = None

    def assigning(out):
        nonlocal last
        last = "assigned"

    def recording(out):
        order.append(last)

    on_new_stream(lambda: None)
    on_new_stream(lambda out: np.copyto(out, table[1]), writes=[first])
    on_new_stream(assigning, writes=[second])
    on_new_stream(recording, writes=[third])
    on_new_stream(partial(len, table))
    on_new_stream(partial(order.append, "partial"))
    npusim.synchronize()
    return order


def many_steps():
    order, (digits,) = [], cells(1)
    streams = [npusim.Stream(), npusim.Stream()]
    for step in range(12):
        with npusim.stream(streams[step % 2]):
            npusim.launch(lambda x, step=step: np.copyto(x, x * 3 + step), writes=[digits])
            npusim.launch(partial(order.append, f"{step:x}"))
    npusim.synchronize()
    return "".join(order), digits.item()


def many_pure_steps():
    (digits,) = cells(1)
    streams = [npusim.Stream(), npusim.Stream()]
    for step in range(12):
        with npusim.stream(streams[step % 2]):
            npusim.launch(lambda x, step=step: np.copyto(x, x * 3 + step), writes=[digits])
    npusim.synchronize()
    return digits.item()


def failing():
    order = []
    on_new_stream(lambda: order.append("a"))
    on_new_stream(lambda: 1 / 0)
    try:
        npusim.synchronize()
    except npusim.TaskError:
        order.append("heard")
    return order
