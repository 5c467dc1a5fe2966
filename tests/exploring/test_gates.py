"""Tasks that wait for something other than a task."""

from dataclasses import dataclass

import pytest
import trio

import npusim
from npurt import COMPUTE, Command, Op, current_runtime, here


@dataclass(eq=False)
class Gate:
    done: bool = False
    end: int = 0


def gated_stream(gate):
    stream = npusim.Stream()
    command = Command(Op("gated", COMPUTE, 1000), here(), action=lambda: None, has_other_effects=True)
    current_runtime().issuer.issue(command, stream.runtime_stream, gate)
    return stream


def spin(stream):
    while not stream.query():
        pass


def spin_on_memory(stream):
    flag, one = npusim.zeros(1).pin_memory(), npusim.ones(1, device="npu")
    stream.wait_stream(npusim.current_stream())
    with npusim.stream(stream):
        flag.copy_(one, non_blocking=True)
    while not flag.item():
        pass


def wait_from_another_stream(stream):
    npusim.current_stream().wait_stream(stream)
    npusim.ones(1, device="npu").item()


@pytest.mark.parametrize("strategy", ["exhaustive", "pct"])
@pytest.mark.parametrize(
    "wait",
    [
        lambda stream: None,
        lambda stream: stream.synchronize(),
        lambda stream: npusim.run(npusim.wait, stream),
        wait_from_another_stream,
        spin,
        spin_on_memory,
    ],
    ids=["end", "synchronize", "await", "other stream", "spin", "spin on memory"],
)
def test_a_gate_that_never_opens_is_a_deadlock(wait, strategy):
    found = npusim.explore(lambda: wait(gated_stream(Gate())), strategy=strategy, schedules=4)
    (outcome,) = found.outcomes
    assert outcome.error.startswith("DeadlockError") and "gated, issued at" in outcome.error


def test_a_gate_that_opens_later_is_no_deadlock():
    async def program():
        gate, x = Gate(), npusim.zeros(1, device="npu")
        npusim.synchronize()
        stream = gated_stream(gate)
        with npusim.stream(stream):
            x.fill_(1)
        early = x.item(), stream.query()
        with trio.move_on_after(1) as scope:
            await npusim.wait(stream)
        gate.done = True
        await npusim.wait(stream)
        return *early, scope.cancelled_caught, x.item()

    assert [outcome.value for outcome in npusim.explore(program).outcomes] == [(0, False, True, 1)]
