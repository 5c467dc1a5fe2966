"""Kernels that may do more than their reads and writes say."""

import itertools
from functools import partial

import numpy as np
import pytest

import npusim
from npusim.exploring import replay


def values(exploration):
    return {outcome.value for outcome in exploration.outcomes}


def note(order, name):
    order.append(name)


@pytest.mark.parametrize("strategy", ["exhaustive", "pct"])
@pytest.mark.parametrize("has_writes", [False, True])
def test_kernels_that_append_through_a_helper_give_every_order(strategy, has_writes):
    def program():
        order = []
        for name in "abc":
            with npusim.stream(npusim.Stream()):
                writes = [npusim.empty(1, device="npu")] if has_writes else []
                npusim.launch(lambda *_, name=name: note(order, name), writes=writes)
        npusim.synchronize()
        return tuple(order)

    found = npusim.explore(program, strategy=strategy, schedules=100)
    assert values(found) == set(itertools.permutations("abc")) and not found.failed
    for outcome in found.outcomes:
        assert replay(program, outcome.token).value == outcome.value


def test_pure_kernels_give_no_choice():
    def program():
        order = []
        for kernel in (lambda: order.append("a"), partial(order.append, "b"), lambda: print(order)):
            with npusim.stream(npusim.Stream()):
                npusim.launch(lambda: np.zeros(4).sum(), duration=1, pure=True)
                npusim.launch(kernel)
        npusim.synchronize()
        return order

    found = npusim.explore(program)
    # The plain schedule, the six orders, and all at once.
    assert (found.schedules, len(found.outcomes)) == (8, 6)


@pytest.mark.parametrize(
    ("pure", "options", "complete"),
    [
        (False, {}, False),
        (True, {}, True),
        (False, {"data": False}, True),
        (False, {"launch_blocking": True}, True),
    ],
)
def test_a_search_is_complete_only_if_no_side_effect_can_run_beside_the_host(pure, options, complete):
    def program():
        for _ in range(2):
            with npusim.stream(npusim.Stream()):
                npusim.launch(lambda out: out.fill(1), writes=[npusim.empty(1, device="npu")], pure=pure)

    found = npusim.explore(program, **options)
    assert found.complete == complete == (found.schedules == 1)
    assert all("pure=True" in limit and __file__ in limit for limit in found.limits)


def test_a_kernel_prints_before_or_after_the_host_and_the_orders_between_are_owned_up_to():
    def program():
        npusim.launch(lambda: print("kernel"))
        print("one")
        print("two")

    found = npusim.explore(program)
    assert [each.stdout.split() for each in found.outcomes] == [
        ["one", "two", "kernel"],
        ["kernel", "one", "two"],
    ]
    assert not found.complete


@pytest.mark.parametrize("strategy", ["exhaustive", "pct"])
def test_orders_of_side_effects_do_not_crowd_out_a_race(strategy):
    """The race is reversed only if all the reader's kernels go before all the writer's."""

    def program():
        x = npusim.zeros(1, device="npu")
        npusim.synchronize()
        with npusim.stream(npusim.Stream()):
            npusim.launch(lambda out: out.fill(1), writes=[x])
            for _ in range(20):
                npusim.launch(lambda: None)
        for _ in range(20):
            npusim.launch(lambda: None)
        return x.item()

    found = npusim.explore(program, strategy=strategy, schedules=20)
    (witness,) = found.witnesses
    assert (witness.outcome.value, witness.expected.value, len(witness.steps)) == (0, 1, 1)
    assert values(found) == {0, 1} and found.schedules == 20
    assert any("pure=True" in limit for limit in found.limits)


def test_a_race_that_only_one_order_of_side_effects_leads_to_has_a_witness():
    def program():
        order, x = [], npusim.zeros(1, device="npu")
        for name in "ab":
            with npusim.stream(npusim.Stream()):
                npusim.launch(partial(note, order, name))
        npusim.synchronize()
        if order == ["b", "a"]:
            with npusim.stream(npusim.Stream()):
                x.fill_(1)
        return x.item()

    (witness,) = npusim.explore(program).witnesses
    assert (witness.outcome.value, witness.expected.value, len(witness.steps)) == (0, 1, 2)
    assert replay(program, witness.token).value == 0
