import inspect

import pytest

import npusim
from npusim._testing.faults import InjectedFault
from npusim.exploring import replay


@pytest.fixture(autouse=True)
def simulation():
    with npusim.Simulation(devices=2) as simulation:
        yield simulation


def test_the_nth_allocation_fails_and_a_retry_succeeds():
    with npusim.fail_allocation(2) as fault:
        kept = npusim.ones(4, device="npu")
        npusim.ones(4).pin_memory()
        before = npusim.memory_allocated()
        with pytest.raises(
            npusim.OutOfMemoryError, match=r"NPU out of memory.*allocation 2 was made to fail"
        ):
            npusim.ones(4, device="npu")
        assert fault.place[:2] == (__file__, inspect.currentframe().f_lineno - 1)
        assert npusim.memory_allocated() == before
        assert (kept + 1).tolist() == [2] * 4


def test_allocations_are_counted_on_one_device_or_in_pinned_memory():
    with npusim.fail_allocation(device="npu:1"), npusim.fail_allocation(pinned=True):
        npusim.ones(4, device="npu:0")
        with pytest.raises(npusim.OutOfMemoryError, match="out of memory"):
            npusim.ones(4, device="npu:1")
        with pytest.raises(npusim.OutOfMemoryError, match="out of pinned host memory"):
            npusim.ones(4).pin_memory()


def test_a_refused_submission_is_raised_by_every_later_call_behind_a_queue():
    with npusim.Simulation():
        x = npusim.ones(4, device="npu")
        with npusim.fail_submission(2):
            x += 1
            x += 1
        for call in (x.zero_, npusim.synchronize):
            with pytest.raises(npusim.TaskError, match="submission 2 was made to fail") as raised:
                call()
            assert isinstance(raised.value.__cause__, InjectedFault)


def test_a_refused_submission_is_raised_at_once_without_a_queue():
    with npusim.Simulation(profile="cuda-h100"):
        x = npusim.ones(4, device="npu")
        with npusim.fail_submission(), pytest.raises(npusim.TaskError):
            x += 1
        assert (x * 3).tolist() == [3] * 4


@pytest.mark.parametrize("schedule", ["timed", "lazy", "eager", "random"])
def test_a_failed_task_is_heard_of_at_the_next_wait_and_no_wait_hangs(schedule):
    with npusim.Simulation(schedule=schedule):
        side = npusim.Stream()
        with npusim.fail_task(stream=side):
            npusim.ones(4, device="npu")
            with npusim.stream(side):
                npusim.ones(4, device="npu")
        npusim.current_stream().wait_stream(side)
        with pytest.raises(npusim.TaskError, match=f"issued at {__file__}.*task 1 was made to fail"):
            npusim.run(npusim.wait, npusim.current_stream())


def test_exploration_varies_where_a_failure_is_heard_of():
    def program():
        doomed, other = npusim.Stream(), npusim.Stream()
        result = npusim.zeros(1).pin_memory()
        with npusim.stream(doomed), npusim.fail_task():
            npusim.ones(4, device="npu")
        with npusim.stream(other):
            result.copy_(npusim.ones(1, device="npu"), non_blocking=True)
        for name, stream in (("other", other), ("doomed", doomed)):
            try:
                stream.synchronize()
            except npusim.TaskError:
                return name, result.item()

    found = npusim.explore(program)
    assert {outcome.value for outcome in found.outcomes} == {("doomed", 1), ("other", 1), ("other", 0)}
    assert found.complete
    assert all(replay(program, outcome.token).value == outcome.value for outcome in found.outcomes)


def test_a_fault_that_never_fires_is_an_error_unless_it_is_not_required():
    with (
        pytest.raises(AssertionError, match="task 3 was to fail, but the block made only 1"),
        npusim.fail_task(3),
    ):
        npusim.ones(4, device="npu")
    with npusim.fail_task(3, required=False) as fault:
        npusim.ones(4, device="npu")
    assert not fault.fired and npusim.ones(4, device="npu").add_(1).add_(1).sum().item() == 12


@pytest.mark.parametrize("nth", [0, -1, 1.5, True, "2"])
def test_a_bad_count_is_refused(nth):
    with pytest.raises(npusim.ConfigError, match="nth must be a whole number from 1"):
        npusim.fail_task(nth)
