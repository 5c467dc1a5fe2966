"""Simulated time, the task queue and the schedules, against figures worked out by hand."""

import pytest

import npusim

ROUND_FIGURES = """
extends = "ascend-910b"
[runtime]
queue_capacity = 8
stream_depth = 1024
[timing]
issue = "1 us"
submit = "2 us"
sync = "3 us"
upload_latency = "10 us"
download_latency = "10 us"
upload_bandwidth = "1 GB/s"
download_bandwidth = "2 GB/s"
"""


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "round.toml"
    path.write_text(ROUND_FIGURES)
    return path


def kernel(seconds):
    npusim.launch(lambda: None, duration=seconds)


def tasks(sim, engine):
    return [record for record in sim.trace if record.engine == engine]


def waits(sim):
    return [record.name for record in sim.trace if record.kind == "wait"]


def megabyte(**where):
    return npusim.empty(1_000_000, dtype=npusim.uint8, **where)


def test_copies_on_two_streams_overlap_with_compute(profile):
    with npusim.Simulation(profile=profile) as sim:
        up, down = npusim.Stream(), npusim.Stream()
        buffers = [(megabyte(device="npu"), megabyte(pin_memory=True)) for _ in range(2)]
        with npusim.stream(up):
            buffers[0][0].copy_(buffers[0][1], non_blocking=True)
        with npusim.stream(down):
            buffers[1][1].copy_(buffers[1][0], non_blocking=True)
        kernel(800e-6)
        npusim.synchronize()
        # The first task is drained at 3 us. The others are issued at 4 and 5, and submitted at 6 and 8.
        spans = [
            (task.start, task.end) for name in ("upload", "download", "compute") for task in tasks(sim, name)
        ]
        assert spans == [(3_000, 1_013_000), (6_000, 516_000), (8_000, 808_000)]
        assert sim.now == pytest.approx(1016e-6)


def test_an_engine_serves_whichever_task_is_ready_first(profile):
    with npusim.Simulation(profile=profile) as sim:
        late, early, source = npusim.Stream(), npusim.Stream(), megabyte(pin_memory=True)
        kernel(500e-6)
        late.wait_stream(npusim.current_stream())
        targets = []
        for stream in (late, early):
            with npusim.stream(stream):
                targets.append(source.to("npu", non_blocking=True))
    first, second = tasks(sim, "upload")
    assert (first.stream, first.start) == (early.stream_id, 12_000)
    assert (second.stream, second.start) == (late.stream_id, first.end)


@pytest.mark.parametrize("schedule", ["timed", "lazy"])
def test_a_full_stream_stalls_the_queue_and_a_full_queue_the_host(profile, schedule):
    with npusim.Simulation(profile=profile, schedule=schedule) as sim:
        kernel(1.0)
        for _ in range(1023 + 8):
            kernel(1e-6)
        assert sim.now < 0.01
        kernel(1e-6)
        assert sim.now == pytest.approx(1.000005)
        assert waits(sim)[-1] == "back-pressure"


@pytest.mark.parametrize(("mode", "delayed"), [("shared", True), ("per-stream", False)])
def test_a_stalled_queue_delays_the_streams_that_share_it(profile, mode, delayed):
    with npusim.Simulation(profile=profile, task_queue=mode) as sim:
        for _ in range(1025):
            kernel(1.0)
        other = npusim.Stream()
        other.record_event().synchronize()
        assert (sim.now > 1) == delayed


def test_with_the_queue_off_the_caller_submits_and_a_full_stream_stalls_it(profile, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "0")
    with npusim.Simulation(profile=profile) as sim:
        for _ in range(1024):
            kernel(1.0)
        assert sim.now == pytest.approx(1024 * 3e-6)
        kernel(1.0)
        assert sim.now == pytest.approx(1.000003)


def test_draining_waits_for_the_queue_and_not_for_the_device(profile):
    with npusim.Simulation(profile=profile) as sim:
        for _ in range(4):
            kernel(1.0)
        assert npusim.current_stream().npu_stream == 0
        assert sim.now == pytest.approx(10e-6)


@pytest.mark.parametrize(
    ("name", "variable"), [("ascend-910b", "ASCEND_LAUNCH_BLOCKING"), ("cuda-h100", "CUDA_LAUNCH_BLOCKING")]
)
def test_launch_blocking_waits_for_operators_and_not_for_copies(name, variable, monkeypatch):
    with npusim.Simulation(profile=name) as sim:
        monkeypatch.setenv(variable, "1")
        kernel(1.0)
        assert sim.now > 1
        result = npusim.ones(4, device="npu").to("cpu", non_blocking=True)
        with pytest.raises(npusim.RaceError, match="host-read-before-sync"):
            result.tolist()


def test_a_bad_queue_variable_is_named(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "7")
    with npusim.Simulation(), pytest.raises(npusim.ConfigError, match="TASK_QUEUE_ENABLE must be 0, 1 or 2"):
        npusim.Stream()


@pytest.mark.parametrize(("schedule", "seen"), [("timed", 0), ("lazy", 0), ("eager", 1)])
def test_an_early_read_gets_stale_bytes(schedule, seen):
    with npusim.Simulation(schedule=schedule, on_finding="ignore") as sim:
        host = npusim.zeros(4, pin_memory=True)
        host.copy_(npusim.ones(4, device="npu"), non_blocking=True)
        assert host.tolist() == [seen] * 4
    assert host.numpy().tolist() == [1] * 4
    assert sim.findings == []


def test_lazy_runs_only_what_a_wait_depends_on():
    ran = []
    with npusim.Simulation(schedule="lazy"):
        a, b, c = (npusim.Stream() for _ in range(3))
        for name, stream in zip("abc", (a, b, c), strict=True):
            with npusim.stream(stream):
                npusim.launch(lambda name=name: ran.append(name))
        c.wait_stream(a)
        c.synchronize()
        assert sorted(ran) == ["a", "c"]
    assert sorted(ran) == ["a", "b", "c"]


def test_the_random_schedule_follows_its_seed():
    def order(seed):
        ran = []
        with npusim.Simulation(schedule="random", seed=seed):
            for index in range(6):
                with npusim.stream(npusim.Stream()):
                    npusim.launch(lambda index=index: ran.append(index))
        return tuple(ran)

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(10)}) > 5


@pytest.mark.parametrize(("schedule", "most"), [("timed", 40), ("lazy", 1), ("eager", 0), ("random", 1)])
def test_a_polling_loop_ends_soon(schedule, most):
    with npusim.Simulation(schedule=schedule) as sim:
        kernel(3600.0)
        event, polls = npusim.current_stream().record_event(), 0
        while not event.query():
            polls += 1
        assert polls <= most
        assert sim.now == pytest.approx(3600.0)


def test_the_trace_is_a_ring_unless_it_is_kept():
    for keep, length in ((False, 20_000), (True, 21_000)):
        with npusim.Simulation(profile="cuda-h100", schedule="eager", keep_trace=keep) as sim:
            for _ in range(21_000):
                sim.runtime.host_work.spend("step", 1)
        assert len(sim.trace) == length


def test_polling_a_new_event_each_time_ends_soon_under_lazy():
    with npusim.Simulation(schedule="lazy"):
        assert any(npusim.current_stream().record_event().query() for _ in range(50))


def test_a_polling_loop_is_one_wait_in_the_trace():
    with npusim.Simulation() as sim:
        kernel(1.0)
        event = npusim.current_stream().record_event()
        while not event.query():
            pass
    (wait,) = (record for record in sim.trace if record.name == "query")
    assert (wait.end - wait.start) / 1e9 == pytest.approx(1.0, abs=1e-4)
