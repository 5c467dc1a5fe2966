import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import npusim
from npurt import acl
from npusim.exploring import replay
from tests.exploring import oracle


def results(exploration):
    return {outcome.error or outcome.value for outcome in exploration.outcomes}


@pytest.mark.parametrize("seed", range(60))
def test_it_finds_exactly_what_brute_force_finds(seed):
    program = oracle.random_program(seed, length=9)
    profile = ("ascend-910b", "cuda-h100")[seed % 2]
    found = npusim.explore(lambda: oracle.on_npusim(program), schedules=10_000, profile=profile)
    assert results(found) == oracle.brute_force(program)
    assert found.complete


@pytest.mark.parametrize("seed", range(8))
def test_pct_finds_only_real_outcomes_and_every_token_replays(seed):
    program = oracle.random_program(seed, length=14)

    def run():
        return oracle.on_npusim(program)

    found = npusim.explore(run, strategy="pct", schedules=30, seed=seed)
    assert results(found) <= oracle.brute_force(program)
    for outcome in found.outcomes:
        assert replay(run, outcome.token).value == outcome.value


@pytest.mark.parametrize("keeps_sources", [True, False])
def test_four_independent_streams_of_ten_copies_take_one_schedule(keeps_sources):
    def program():
        kept = []
        for _ in range(4):
            with npusim.stream(npusim.Stream()):
                for value in range(10):
                    source = npusim.full((64,), value).pin_memory()
                    kept += [source.to("npu", non_blocking=True), source if keeps_sources else None]
        npusim.synchronize()
        return sum(tensor.sum().item() for tensor in kept[::2])

    found = npusim.explore(program)
    assert (found.schedules, found.complete, results(found)) == (1, True, {4 * 45 * 64})


@pytest.mark.parametrize(("streams", "each"), [(2, 3), (3, 2), (4, 1)])
def test_each_order_of_the_conflicts_is_run_once(streams, each):
    def program():
        digits = npusim.zeros(1, dtype=npusim.int64, device="npu")
        npusim.synchronize()
        for digit in range(1, streams + 1):
            with npusim.stream(npusim.Stream()):
                for _ in range(each):
                    npusim.launch(
                        lambda x, digit=digit: np.copyto(x, x * 10 + digit), writes=[digits], pure=True
                    )
        npusim.synchronize()
        return digits.item()

    found = npusim.explore(program)
    assert (
        found.schedules
        == len(found.outcomes)
        == math.factorial(streams * each) // math.factorial(each) ** streams
    )


def upload_and_poll(body):
    def program():
        side, event = npusim.Stream(), npusim.Event()
        source = npusim.ones(1 << 16).pin_memory()
        with npusim.stream(side):
            x = source.to("npu", non_blocking=True)
            event.record()
        return body(event, x)

    return program


@pytest.mark.parametrize("strategy", ["exhaustive", "pct"])
def test_a_bug_on_one_branch_of_a_query_is_found(strategy):
    def body(event, x):
        if not event.query():
            return event.synchronize()
        with npusim.stream(npusim.Stream()):
            x.fill_(2)
        return x.sum().item()

    with npusim.Simulation() as default:
        upload_and_poll(body)()
    assert not default.findings
    found = npusim.explore(upload_and_poll(body), strategy=strategy, schedules=20)
    assert [finding.kind for finding in found.findings] == ["stream-race"]
    (witness,) = found.witnesses
    assert witness.steps[0].endswith("answers True") and len(witness.steps) == 2
    assert (witness.outcome.value, witness.expected.value) == (1 << 16, 2 << 16)


def test_false_polls_in_a_row_are_one_choice():
    def spin(event, x):
        turns = 0
        while not event.query():
            turns += 1
        return turns > 0

    found = npusim.explore(upload_and_poll(spin))
    assert (found.schedules, found.complete, results(found)) == (2, True, {True, False})


def test_a_loop_that_gives_up_meets_every_answer():
    found = npusim.explore(upload_and_poll(lambda event, x: tuple(event.query() for _ in range(3))))
    assert results(found) == set(itertools.combinations_with_replacement((False, True), 3))
    assert found.complete


def test_a_loop_over_events_sees_them_complete_in_every_order():
    def program():
        waiting, order = {}, []
        for name in "abc":
            with npusim.stream(npusim.Stream()):
                npusim.ones(4, device="npu")
                waiting[name] = npusim.current_stream().record_event()
        while waiting:
            for name, event in list(waiting.items()):
                if event.query():
                    order.append(name)
                    del waiting[name]
        return tuple(order)

    found = npusim.explore(program)
    assert results(found) == set(itertools.permutations("abc")) and found.complete


@pytest.mark.parametrize("polls", ["event", "stream"])
def test_a_polling_loop_that_issues_work_ends_and_is_not_called_complete(polls):
    def body(event, x):
        y = npusim.zeros(1, device="npu")
        while not (event if polls == "event" else npusim.current_stream()).query():
            y += 1
        return y.item()

    found = npusim.explore(upload_and_poll(body), schedules=5)
    assert {0.0, 1.0} <= results(found)
    assert any("so that its loop would end" in limit for limit in found.limits)


def test_a_spin_on_pinned_memory_ends():
    def program():
        flag = npusim.zeros(1).pin_memory()
        flag.copy_(npusim.ones(1, device="npu"), non_blocking=True)
        while not flag.item():
            pass

    found = npusim.explore(program)
    assert [finding.kind for finding in found.findings] == ["host-read-before-sync"] and not found.complete


def after_a_deferred_free(look):
    def program():
        side = npusim.Stream()
        old = npusim.full((1 << 18,), 7.0, device="npu")
        address = old.data_ptr()
        side.wait_stream(npusim.current_stream())
        with npusim.stream(side):
            copy = old.clone()
        old.record_stream(side)
        del old
        return look(npusim.empty(1 << 18, device="npu"), address, copy)

    return program


@pytest.mark.parametrize(
    ("look", "expected"),
    [
        (lambda new, address, copy: new.data_ptr() == address, {True, False}),
        (lambda new, address, copy: new[0].item(), {0.0, 7.0}),
        (lambda new, address, copy: npusim.memory_stats()["active.all.current"], {2, 3}),
        (lambda new, address, copy: new.fill_(1)[0].item(), {1.0}),
    ],
    ids=["address", "stale bytes", "statistics", "nothing"],
)
def test_when_blocks_come_free_is_varied_if_the_program_can_tell(look, expected):
    found = npusim.explore(after_a_deferred_free(look), profile="cuda-h100")
    assert results(found) == expected and found.complete
    assert (found.schedules == 1) == (len(expected) == 1)


def test_the_harm_of_a_race_that_needs_a_block_to_come_free_is_shown():
    def program():
        recorded, forgotten = npusim.Stream(), npusim.Stream()
        staging, kept = npusim.ones(64).pin_memory(), []
        with npusim.stream(recorded):
            kept.append(staging.to("npu", non_blocking=True))
        with npusim.stream(forgotten):
            kept.append(npusim.from_numpy(staging.numpy()[8:]).to("npu", non_blocking=True))
        del staging
        npusim.zeros(64).pin_memory()
        npusim.synchronize()
        return kept[1].sum().item()

    found = npusim.explore(program)
    assert (
        results(found) == {56.0, 0.0}
        and all(outcome.findings for outcome in found.outcomes)
        and found.witnesses
    )


def test_a_correct_prefetcher_takes_one_schedule():
    def program():
        compute, loader = npusim.current_stream(), npusim.Stream()
        total = npusim.zeros(256, device="npu")
        for step in range(100):
            with npusim.stream(loader):
                batch = npusim.full((256,), float(step)).pin_memory().to("npu", non_blocking=True)
            compute.wait_stream(loader)
            batch.record_stream(compute)
            total += batch * 2
        return total[0].item()

    found = npusim.explore(program)
    assert (found.schedules, found.complete, results(found)) == (1, True, {9900.0})


@pytest.mark.parametrize("profile", ["ascend-910b", "cuda-h100"])
def test_a_race_behind_a_full_stream_is_not_lost_silently(profile):
    def program():
        x = npusim.zeros(1, device="npu")
        npusim.synchronize()
        with npusim.stream(npusim.Stream()):
            x.fill_(-1e6)
        for _ in range(npusim.current_simulation().profile.runtime.stream_depth + 50):
            npusim.launch(lambda: None, pure=True)
        return x.item()

    found = npusim.explore(program, profile=profile)
    assert -1e6 in results(found) and (0 in results(found) or not found.complete)


def test_the_limit_on_schedules_is_reported():
    program = oracle.random_program(149, length=12)
    found = npusim.explore(lambda: oracle.on_npusim(program), schedules=7)
    assert found.schedules == 7 and found.limits == ["it reached its limit of 7 schedules"]


def test_a_program_that_keeps_state_is_told_that_it_does_not_repeat():
    calls = itertools.count()

    def program():
        for _ in range(next(calls)):
            npusim.ones(1, device="npu")
        return npusim.current_stream().record_event().query()

    assert "does not repeat itself" in npusim.explore(program).limits[0]


def test_pct_finds_a_bug_that_needs_many_races_to_go_one_way():
    def program():
        flags, side = npusim.zeros(12, device="npu"), npusim.Stream()
        npusim.synchronize()
        for index in range(12):
            with npusim.stream(side):
                flags[index].fill_(1)
        assert sum(flags[index].item() for index in range(12))

    assert not any(outcome.error for outcome in npusim.explore(program, schedules=20).outcomes)
    found = npusim.explore(program, strategy="pct", schedules=20)
    assert any(outcome.error for outcome in found.outcomes) and found.limits == ["it was a random sample"]


def test_a_search_of_a_program_with_threads_is_not_called_complete():
    def program():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda size: npusim.ones(size, device="npu").sum().item(), (1, 2)))

    (limit,) = npusim.explore(program).limits
    assert "order of threads is not varied" in limit


def test_a_direct_call_may_overtake_the_queue_however_much_time_has_passed():
    def program():
        source, target = npusim.zeros(1, device="npu"), npusim.zeros(1, device="npu")
        handle = npusim.current_stream().npu_stream
        source.fill_(3)
        npusim.run(trio.sleep, 0.01)
        acl.memcpy_async(target.data_ptr(), 4, source.data_ptr(), 4, acl.MemcpyKind.DEFAULT, handle)
        return target.item()

    (witness,) = npusim.explore(program).witnesses
    assert (witness.finding.kind, witness.outcome.value, witness.expected.value) == ("queue-bypass", 0, 3)
