"""A replay's predictions, against running the same program under the other setting."""

from contextlib import suppress

import pytest

from npurt.allocator.config import load_config
from npurt.profiles.files import load_profile
from npurt.reporting.sites import here
from npurt.support.errors import OutOfMemoryError
from npusim.replay.comparison import Experiment
from npusim.replay.recording import Recording
from npusim.replay.study import study
from tests.allocator.driving import trace
from tests.allocator.mock import ASCEND, CUDA, GIB, MIB, make
from tests.replay.recorder import parse, perform, plain

SETTINGS = ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]
COLLECTING = "garbage_collection_threshold:0.6,per_process_memory_fraction:0.9"


def recorded(lines, rules=CUDA, capacity=64 * GIB, max_entries=10**6):
    allocator = make(rules, capacity=capacity)
    allocator.start_history(max_entries)
    perform(allocator, lines)
    return parse(plain(allocator))


def run(lines, text, capacity, rules=CUDA):
    """The allocator after the program, or None if that ran out of memory."""
    with suppress(OutOfMemoryError):
        allocator = make(rules, text, capacity)
        perform(allocator, lines, tolerate_failure=False)
        return allocator


def growing_buffers():
    """Each buffer is larger than the last, and a small tensor that outlives it pins its segment."""
    lines = []
    for step in range(8):
        lines += [
            {"op": "alloc", "id": "buffer", "size": (40 + 4 * step) * MIB, "stream": 0},
            {"op": "free", "id": "buffer"},
            {"op": "alloc", "id": step, "size": (21 + 2 * step) * MIB + MIB // 2, "stream": 0},
        ]
    return lines


@pytest.mark.parametrize("name", ["train_eager_attention", "streams"])
@pytest.mark.parametrize("text", [*SETTINGS, COLLECTING])
def test_predictions_equal_a_real_run(name, text):
    lines = trace(name)[1][:250]
    experiment = Experiment(Recording(0, *recorded(lines).devices[0]), CUDA, load_config(CUDA, text))
    least, proven = experiment.least_memory()
    assert proven
    floor = experiment.recording.peak_live // (2 * MIB) * 2 * MIB
    assert least == next(size for size in range(floor, 64 * GIB, 2 * MIB) if run(lines, text, size))
    for memory in (least, 64 * GIB):
        result, stats = experiment.result(memory), run(lines, text, memory).stats
        assert (result.fits, result.retries) == (True, stats.retries)
        assert result.peak_reserved == stats.both.reserved_bytes.peak
    assert not experiment.result(least - 2 * MIB).fits


def test_the_setting_that_removes_fragmentation_is_recommended():
    found = study(recorded(growing_buffers()), memory=320 * MIB)
    assert not found.trials[0].fits
    assert found.recommended.fits
    assert run(growing_buffers(), found.recommended.setting, 320 * MIB)


def test_the_recorded_setting_is_kept_if_nothing_is_better():
    lines = [{"op": "alloc", "id": n, "size": 40 * MIB, "stream": 0} for n in range(4)]
    found = study(recorded(lines))
    assert found.recommended is found.trials[0]
    assert (found.recommended.least_memory, found.recommended.fullest.fragmentation) == (160 * MIB, 0)


def test_a_run_that_died_out_of_memory_gives_its_devices_size():
    allocator = make(capacity=300 * MIB)
    allocator.start_history()
    with pytest.raises(OutOfMemoryError):
        perform(allocator, growing_buffers(), tolerate_failure=False)
    found = study(parse(plain(allocator)), settings=["expandable_segments:True"])
    assert (found.memory, found.match.errors) == (300 * MIB, 0)
    assert [trial.fits for trial in found.trials] == [False, True]


def test_a_failure_that_the_program_survived_need_not_fit():
    allocator = make(capacity=100 * MIB)
    allocator.start_history()
    with pytest.raises(OutOfMemoryError):
        allocator.allocate(GIB, 0, here())
    allocator.allocate(30 * MIB, 0, here())
    assert study(parse(plain(allocator))).trials[0].least_memory == 30 * MIB


def test_a_mid_run_recording_is_also_tried_from_a_fresh_start():
    found = study(recorded(growing_buffers(), max_entries=8), settings=["expandable_segments:True"])
    assert [(trial.setting, trial.as_recorded) for trial in found.trials[:2]] == [("", True), ("", False)]
    assert found.trials[0].fullest.peak_reserved == found.match.devices[0].recorded_peak_reserved
    assert len({trial.fullest.peak_requested for trial in found.trials}) == 1


def test_a_cuda_recording_can_be_tried_on_ascend():
    lines = growing_buffers()
    found = study(recorded(lines), profile=load_profile("ascend-910b"), settings=[""])
    assert (found.match.profile.platform, found.match.errors) == ("cuda", 0)
    assert [trial.fullest.peak_reserved for trial in found.trials] == [run(lines, "", GIB, ASCEND).reserved]


def test_a_fresh_start_that_changes_nothing_gets_no_row():
    lines = [{"op": "alloc", "id": n, "size": 40 * MIB, "stream": 0} for n in range(4)]
    found = study(recorded(lines, max_entries=4), settings=[""])
    assert not found.recordings[0].starts_empty
    assert [trial.as_recorded for trial in found.trials] == [True]


def test_a_small_saving_is_not_worth_releasing_segments_all_the_time():
    lines = []
    for size in range(1000, 40, -40):
        lines += [{"op": "alloc", "id": 0, "size": (size + 2) * MIB, "stream": 0}, {"op": "free", "id": 0}]
    lines += [{"op": "alloc", "id": size, "size": size * MIB, "stream": 0} for size in (30, 992)]
    found = study(recorded(lines), settings=SETTINGS[1:3], memory=4 * GIB)
    _, expandable, limited = found.trials
    assert limited.devices[0].refusals > limited.retries == 0
    assert limited.least_memory < expandable.least_memory
    assert found.recommended is expandable


def test_a_run_that_does_not_fit_has_no_peak_in_the_json():
    (setting,) = study(recorded(growing_buffers()), settings=[""], memory=100 * MIB).to_json()["settings"]
    assert (setting["fits"], setting["peak_reserved"], setting["devices"][0]["fragmentation"]) == (
        False,
        None,
        None,
    )
