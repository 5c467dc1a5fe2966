import random
import re

import numpy as np
import pytest
import trio

import npusim
from npusim import assert_finding, assert_happens_before, assert_may_overlap, assert_never_blocks


@pytest.fixture(autouse=True, params=["timed", "eager"])
def simulation(request):
    with npusim.Simulation(schedule=request.param) as simulation:
        yield simulation


def name(stream):
    return f"stream {stream.stream_id}"


def piece(title, *streams):
    with npusim.work(title) as work:
        for stream in streams:
            with npusim.stream(stream):
                npusim.ones(4, device="npu")
    return work


def failure(assertion, *args):
    with pytest.raises(AssertionError) as raised:
        assertion(*args)
    return re.sub(r"\S+\.py:\d+", "LINE", str(raised.value)).splitlines()


def test_a_chain_of_waits_is_order_and_is_shown():
    a, b, c = npusim.Stream(), npusim.Stream(), npusim.Stream()
    first = piece("load", a)
    b.wait_stream(a)
    b.synchronize()
    second = piece("step", c)
    assert_happens_before(first, second)
    assert failure(assert_may_overlap, second, first) == [
        "'step' and 'load' cannot overlap: 'load' always ends first",
        f"  fill_ at LINE on {name(a)}",
        f"  -> {name(b)} waits for {name(a)} at LINE",
        f"  -> the host waits for {name(b)} at LINE",
        f"  -> fill_ at LINE on {name(c)}",
    ]
    assert failure(assert_happens_before, second, first)[1] == "  it is the other way round:"


def test_the_missing_link_and_the_waits_that_nearly_gave_it_are_shown():
    a, b, idle = npusim.Stream(), npusim.Stream(), npusim.Stream()
    early = a.record_event()
    first = piece("load", a)
    b.wait_event(early)
    b.wait_stream(idle)
    second = piece("step", b)
    b.wait_stream(a)
    assert_may_overlap(first, second)
    assert failure(assert_happens_before, first, second)[1:] == [
        f"  nothing orders fill_ at LINE on {name(a)} before fill_ at LINE on {name(b)}",
        f"  {name(b)} waits for {name(a)} at LINE, but only for its work up to LINE, which comes too early",
        f"  {name(b)} waits for {name(idle)} at LINE, but that stream had not waited for {name(a)} by then",
        f"  {name(b)} waits for {name(a)} at LINE, but that comes too late",
        f"  missing: {name(b)} must wait for {name(a)} between the two: later.wait_stream(earlier)",
    ]


def test_every_stream_of_a_piece_must_be_ordered():
    a, b = npusim.Stream(), npusim.Stream()
    first, second = piece("both", a, b), piece("one", a)
    assert f"on {name(b)} before" in failure(assert_happens_before, first, second)[1]
    assert_may_overlap(first, second)


def test_a_block_with_no_device_work_stands_for_the_host():
    stream = npusim.Stream()
    setup, upload, meanwhile = piece("setup"), piece("upload", stream), piece("meanwhile")
    while not stream.query():
        pass
    afterwards = piece("afterwards")
    assert_happens_before(setup, upload)
    assert_may_overlap(upload, meanwhile)
    assert_happens_before(upload, afterwards)
    assert "issued any device work" in failure(assert_may_overlap, setup, meanwhile)[0]


@pytest.mark.parametrize("seed", range(20))
def test_the_verdict_is_reachability_in_the_graph_of_waits(seed):
    rng, streams = random.Random(seed), [npusim.Stream() for _ in range(4)]
    before, host, pieces = [set() for _ in streams], set(), []
    for number in range(25):
        own, other, action = rng.randrange(4), rng.randrange(4), rng.random()
        if action < 0.5:
            before[own] |= host
            pieces.append((number, piece(str(number), streams[own]), set(before[own])))
            before[own].add(number)
        elif action < 0.92:
            streams[own].wait_stream(streams[other])
            before[own] |= before[other]
        else:
            streams[own].synchronize()
            host |= before[own]
    for index, (number, first, _) in enumerate(pieces):
        for _, second, preceding in pieces[index + 1 :]:
            holds, fails = assert_happens_before, assert_may_overlap
            if number not in preceding:
                holds, fails = fails, holds
            holds(first, second)
            assert len(failure(fails, first, second)) >= (4 if number in preceding else 3)


def test_a_piece_holds_only_its_own_host_tasks_work():
    a, b, pieces = npusim.Stream(), npusim.Stream(), []

    async def issue(stream):
        with npusim.work() as work, npusim.stream(stream):
            await trio.sleep(1)
            npusim.ones(4, device="npu")
            await trio.sleep(1)
        pieces.append(work)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(issue, a)
            nursery.start_soon(issue, b)

    npusim.run(main)
    assert [len(work.lasts) for work in pieces] == [1, 1]


def test_misuse_is_named():
    with npusim.work() as unfinished, pytest.raises(ValueError, match="has not ended yet"):
        assert_happens_before(piece("a"), unfinished)
    with pytest.raises(TypeError, match="not Stream"):
        assert_may_overlap(unfinished, npusim.Stream())
    with pytest.raises(npusim.ConfigError, match="no kind of finding"), assert_finding("race"):
        pass


def test_asynchronous_calls_never_block():
    with assert_never_blocks():
        stream = npusim.Stream()
        with npusim.stream(stream):
            x = npusim.ones(4).pin_memory().to("npu", non_blocking=True)
            x.to("cpu", non_blocking=True)
        stream.query()
        npusim.run(npusim.wait, stream)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0].item(),
        lambda x: x.copy_(npusim.ones(4), non_blocking=True),
        lambda x: npusim.synchronize(),
        lambda x: npusim.empty_cache(),
    ],
)
def test_a_synchronising_call_blocks_even_on_an_idle_device(call):
    x = npusim.ones(4, device="npu")
    npusim.synchronize()
    line = f"{__file__}:{call.__code__.co_firstlineno}"
    with pytest.raises(AssertionError, match=f"makes the host wait.*\n.* at {line}"), assert_never_blocks():
        call(x)


def race():
    with npusim.stream(npusim.Stream()):
        x = npusim.ones(4, device="npu")
    return x + 1


def test_an_expected_finding_is_taken_from_the_simulation_only_within_the_block(simulation):
    for _ in range(2):
        with assert_finding("stream-race", match="return x + 1") as found:
            race()
        assert [finding.count for finding in found] == [1] and not simulation.findings
    with pytest.raises(npusim.RaceError):
        race()


def test_a_missing_finding_fails_and_shows_the_others():
    with (
        pytest.raises(AssertionError, match="no overlap finding, but:\nstream-race"),
        assert_finding("overlap"),
    ):
        race()


def test_another_error_beside_the_expected_one_is_still_raised():
    with pytest.raises(npusim.RaceError, match="stream-race"), assert_finding("host-read-before-sync"):
        race().to("cpu", non_blocking=True).tolist()


def test_a_finding_that_needs_its_task_to_run_is_seen():
    with assert_finding("undefined-cast"):
        npusim.from_numpy(np.array([np.nan], np.float32)).to("npu").to(npusim.int32)
