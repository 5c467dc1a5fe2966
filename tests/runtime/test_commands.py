"""A command is a description of work, and each issue of it is a task of its own, which may wait for a gate."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

import npusim
from npurt import COMPUTE, Command, Op, Span, here

SCHEDULES = ("timed", "lazy", "eager", "random")
OP = Op("step", COMPUTE, 1000)


@dataclass(eq=False)
class Gate:
    """A gate that is not a task."""

    done: bool = False
    end: int = -1

    def open(self, runtime, time):
        self.done, self.end = True, time
        runtime.schedule.gate_opened(self)

    def __str__(self):
        return "the test's gate"


def increment(array):
    array += 1


def increment_command(runtime):
    allocation = runtime.memory.allocate(16, 0)
    array = allocation.bytes()
    array[:] = 0
    return Command(OP, here(), (), (Span(allocation, allocation.region),), increment, (array,)), array


def issue_logged(runtime, stream, log, name, gate=None):
    return runtime.issuer.issue(Command(OP, here(), action=log.append, args=(name,)), stream, gate)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_command_that_is_issued_twice_runs_twice(schedule):
    with npusim.Simulation(schedule=schedule) as sim:
        runtime, stream = sim.runtime, sim.runtime.host.current_stream()
        command, array = increment_command(runtime)
        first, second = runtime.issuer.issue(command, stream), runtime.issuer.issue(command, stream)
        npusim.synchronize()
        assert array.tolist() == [2] * 16
        assert first.id < second.id
        assert first.end <= second.start

        # Its finished runs have not used it up.
        runtime.issuer.issue(command, stream)
        npusim.synchronize()
        assert array.tolist() == [3] * 16
    assert [record.name for record in sim.trace if record.kind == "task"] == ["step"] * 3


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_run_of_a_command_is_checked(schedule, waits):
    with npusim.Simulation(schedule=schedule, on_finding="collect") as sim:
        runtime, main, side = sim.runtime, sim.runtime.host.current_stream(), npusim.Stream().runtime_stream
        command, _ = increment_command(runtime)
        first = runtime.issuer.issue(command, main)
        if waits:
            runtime.issuer.wait_stream(side, main)
        second = runtime.issuer.issue(command, side)
    expected = [] if waits else [("stream-race", (first.id, second.id))]
    assert [(finding.kind, finding.tasks) for finding in sim.findings] == expected


@pytest.mark.parametrize("profile", ["ascend-910b", "cuda-h100"])
@pytest.mark.parametrize("opens_at", [0, 5_000_000], ids=["in the past", "in the future"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_gate_holds_its_stream_until_it_opens(schedule, opens_at, profile):
    with npusim.Simulation(profile, schedule=schedule) as sim:
        runtime, held, free = sim.runtime, npusim.Stream(), npusim.Stream()
        gate, log = Gate(), []
        gated = issue_logged(runtime, held.runtime_stream, log, "gated", gate)
        behind = issue_logged(runtime, held.runtime_stream, log, "behind")
        for _ in range(20):
            issue_logged(runtime, free.runtime_stream, log, "free")
            free.synchronize()
        assert not held.query()
        assert log == ["free"] * 20

        gate.open(runtime, opens_at)
        held.synchronize()
        assert log[20:] == ["gated", "behind"]
        assert max(gate.end, gated.submitted) <= gated.start < gated.end <= behind.start
        assert behind.end <= runtime.host.now


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_gate_that_is_open_already_still_sets_the_earliest_start(schedule):
    with npusim.Simulation(schedule=schedule) as sim:
        task = issue_logged(
            sim.runtime, sim.runtime.host.current_stream(), [], "gated", Gate(True, 5_000_000)
        )
    assert task.start == 5_000_000


def test_a_gate_that_opens_in_the_future_keeps_no_engine_from_other_streams():
    with npusim.Simulation(schedule="timed") as sim:
        runtime, gate = sim.runtime, Gate(True, 5_000_000)
        gated = issue_logged(runtime, npusim.Stream().runtime_stream, [], "gated", gate)
        free = issue_logged(runtime, npusim.Stream().runtime_stream, [], "free")
    assert free.end < gate.end <= gated.start


def poll(stream):
    for _ in range(1000):
        stream.query()


WAITS = {
    "Stream.synchronize": lambda stream: stream.synchronize(),
    "Event.synchronize": lambda stream: stream.record_event().synchronize(),
    "synchronize": lambda stream: npusim.synchronize(),
    "query": poll,
}


def deadlock_message(schedule, wait):
    with npusim.Simulation(schedule=schedule) as sim:
        held, follower = npusim.Stream(), npusim.Stream()
        gate, log = Gate(), []
        issue_logged(sim.runtime, held.runtime_stream, log, "gated", gate)
        follower.wait_stream(held)
        issue_logged(sim.runtime, follower.runtime_stream, log, "follower")
        with pytest.raises(npusim.DeadlockError) as caught:
            wait(follower)
        assert not log
        gate.open(sim.runtime, sim.runtime.host.now)
    assert log == ["gated", "follower"]
    return str(caught.value)


@pytest.mark.parametrize("wait", WAITS)
def test_a_gate_that_stays_shut_gives_one_error_under_every_schedule(wait):
    messages = {deadlock_message(schedule, WAITS[wait]) for schedule in SCHEDULES}
    assert len(messages) == 1, messages
    assert "waits for the test's gate" in messages.pop()


AWAITS_A_SHUT_GATE = """
import sys, npurt, npusim

class Gate:
    done, end = False, -1

with npusim.Simulation(schedule=sys.argv[1]) as sim:
    command = npurt.Command(npurt.Op("step", npurt.COMPUTE, 1000), npurt.here())
    sim.runtime.issuer.issue(command, sim.runtime.host.current_stream(), Gate())
    try:
        npusim.run(npusim.wait, npusim.current_stream())
    except Exception as error:
        print(type(error).__name__)
"""


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_awaiting_a_gate_that_stays_shut_is_a_deadlock(schedule):
    # In a process of its own, since a run of trio that breaks leaves its tasks behind.
    command = [sys.executable, "-c", AWAITS_A_SHUT_GATE, schedule]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == "DeadlockError\n", result.stderr


def message_with_other_work(schedule):
    with npusim.Simulation(schedule=schedule) as sim:
        held, other, gate = npusim.Stream(), npusim.Stream(), Gate()
        issue_logged(sim.runtime, other.runtime_stream, [], "other")
        issue_logged(sim.runtime, held.runtime_stream, [], "gated", gate)
        with pytest.raises(npusim.DeadlockError) as caught:
            held.synchronize()
        gate.open(sim.runtime, sim.runtime.host.now)
    return str(caught.value)


@pytest.mark.parametrize("schedule", ["lazy", "eager", "random"])
def test_the_error_does_not_depend_on_work_that_could_still_run(schedule):
    assert message_with_other_work(schedule) == message_with_other_work("timed")
