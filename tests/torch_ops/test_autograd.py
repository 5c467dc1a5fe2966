"""Backward passes follow the stream rules of PyTorch's engine on CUDA."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
import trio
from torch.utils.checkpoint import checkpoint

import npusim
from tests.torch_ops.support import errors, issued, ones, options, side_stream


def on(stream, work, *inputs):
    """Run on a stream and hand the result back, correctly."""
    home = torch.cuda.current_stream()
    stream.wait_stream(home)
    with torch.cuda.stream(stream):
        result = work(*inputs)
    home.wait_stream(stream)
    for tensor in inputs:
        tensor.record_stream(stream)
    result.record_stream(home)
    return result


def test_nodes_and_their_hooks_run_on_their_forward_streams(sim):
    weight, side, seen = ones(4, requires_grad=True), torch.cuda.Stream(), []
    hidden = on(side, torch.sin, weight)
    result = hidden.exp()
    for tensor in (weight, hidden, result):
        tensor.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    with issued(sim) as tasks:
        result.sum().backward()
    home = torch.cuda.current_stream()
    assert seen == [home, side, side]
    assert {task.stream.stream_id for task in tasks if task.op.name == "aten::cos"} == {side.stream_id}
    torch.testing.assert_close(weight.grad.cpu(), torch.ones(4).sin().exp() * torch.ones(4).cos())


def test_gradients_are_summed_on_their_consumers_streams(sim):
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    weight = ones(4, requires_grad=True)
    left, right = on(first, torch.sin, weight), on(second, torch.cos, ones(8, requires_grad=True))
    # Each of these nodes feeds both consumers, so one node is followed by sums on two streams.
    joined = on(third, lambda a, b: torch.cat([a, b]), left, right), torch.cat([left, right])
    with issued(sim) as tasks:
        torch.autograd.backward(joined, [ones(12), ones(12)])
    sums = [task.stream.stream_id for task in tasks if task.op.name in ("aten::add", "aten::add_")]
    assert sums == [first.stream_id, second.stream_id]
    torch.testing.assert_close(weight.grad.cpu(), 2 * torch.ones(4).cos())


def test_a_gradient_that_crosses_streams_is_recorded_on_its_consumers(sim):
    from npusim.torch._backend import storage

    side, recorded = torch.cuda.Stream(), []
    hidden = on(side, torch.sin, ones(4, requires_grad=True))
    hidden.register_hook(lambda gradient: recorded.extend(storage.allocation_of(gradient).block.streams))
    hidden.exp().sum().backward()
    assert recorded == [side.cuda_stream]


@options(on_finding="collect")
@pytest.mark.parametrize("inside", [False, True])
def test_gradients_are_ready_for_the_callers_stream_alone(sim, inside):
    weight = ones(4, requires_grad=True)
    with torch.cuda.stream(side_stream()):
        loss = (weight * 2).sum()
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    weight.grad + 1
    assert errors(sim) == ["stream-race"] * inside


def test_final_callbacks_find_the_gradients_ready(sim):
    weight, totals = ones(4, requires_grad=True), []
    result = on(torch.cuda.Stream(), lambda x: x * 2, weight)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    result.register_hook(lambda _: queue(lambda: totals.append(weight.grad.sum())))
    result.sum().backward()
    assert totals[0].item() == 8


def test_a_graph_made_by_another_thread(sim):
    weight, side, results, seen = ones(4, requires_grad=True), side_stream(), [], []
    (weight * 2 * 3).sum()

    def forward():
        with torch.cuda.stream(side):
            results.append(weight.exp().sum())

    thread = threading.Thread(target=forward)
    thread.start()
    thread.join()
    weight.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    results[0].backward()
    assert seen == [side]


def test_a_graph_over_two_devices_and_the_host(sim):
    weight = torch.ones(4, requires_grad=True)
    hidden = on(torch.cuda.Stream(), torch.square, weight.to("cuda:0") * 2)
    (hidden.to("cuda:1") * 3).cpu().sum().backward()
    assert weight.grad.tolist() == [24] * 4
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("checkpoint_first", [False, True])
def test_a_nested_pass_shares_a_leaf_with_the_outer_one(sim, checkpoint_first):
    weight, inputs, side = ones(4, requires_grad=True), ones(4, requires_grad=True), torch.cuda.Stream()

    def checkpointed():
        return on(side, lambda x: checkpoint(lambda y: (y * weight).square(), x, use_reentrant=True), inputs)

    parts = [lambda: weight * 3, checkpointed][:: -1 if checkpoint_first else 1]
    sum(part().sum() for part in parts).backward()
    assert (weight.grad.tolist(), inputs.grad.tolist()) == ([5] * 4, [2] * 4)


def random_graph(seed, device):
    """The gradients of a graph whose nodes are spread over three streams."""
    chance = random.Random(seed)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    steps = [
        torch.add,
        torch.mul,
        lambda a, b: (a - b).tanh(),
        lambda a, b: a.flip(0) * b.sum(),
        lambda a, b: checkpoint(lambda x, y: (x * y).sin(), a, b, use_reentrant=False),
    ]
    leaves = [torch.linspace(0, 1 / n, 4, device=device, requires_grad=True) for n in (1, 2)]
    values = list(leaves)
    for _ in range(10):
        stream, step, inputs = chance.choice(streams), chance.choice(steps), chance.choices(values, k=2)
        values.append(step(*inputs) if device == "cpu" else on(stream, step, *inputs))
    loss = sum(values).sum()
    if seed % 3 == 0:
        loss.backward()
        return [leaf.grad.cpu() for leaf in leaves]
    gradients = torch.autograd.grad(loss, [leaves[0], values[5]], create_graph=seed % 3 == 1)
    if gradients[0].requires_grad:
        gradients = torch.autograd.grad(gradients[0].square().sum(), leaves[0], materialize_grads=True)
    return [gradient.cpu() for gradient in gradients]


def test_random_graphs_over_streams_give_the_cpus_gradients_and_no_finding(sim):
    for seed in range(45):
        with npusim.Simulation(schedule="random", seed=seed):
            torch.testing.assert_close(random_graph(seed, "cuda"), random_graph(seed, "cpu"))


@options(memory=6 << 20)
def test_the_simulators_own_errors_leave_backward_cleanly(sim):
    weight = ones(1, requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError):
        weight.expand(1 << 24)[:1].sum().backward()
    result = weight.exp()
    with torch.cuda.stream(side_stream()):
        result.data.zero_()
    with pytest.raises(npusim.RaceError, match="stream-race"):
        result.backward(ones(1))


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 1

    @staticmethod
    def backward(ctx, gradient):
        fail()


def fail(*_):
    raise KeyError("in backward")


@pytest.mark.parametrize("streams", [1, 2])
def test_an_exception_in_backward_reaches_the_caller(sim, streams):
    def hooked(register):
        return lambda x: (result := x * 2, register(result))[0]

    weight, home = ones(4, requires_grad=True), torch.cuda.current_stream()
    stream = home if streams == 1 else torch.cuda.Stream()
    for work in (
        hooked(lambda result: result.register_hook(fail)),
        hooked(lambda result: result.grad_fn.register_prehook(fail)),
        hooked(lambda result: result.grad_fn.register_hook(fail)),
        Failing.apply,
        lambda x: checkpoint(Failing.apply, x, use_reentrant=True),
    ):
        with pytest.raises(KeyError, match="in backward"):
            on(stream, work, weight).sum().backward()
        assert torch.cuda.current_stream() == home
    on(stream, lambda x: x * 3, weight).sum().backward()
    assert weight.grad.tolist() == [3] * 4


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def hooked_sine(tensor, seen):
    """One more node, whose hook notes the stream that it was made on and the one that it runs on."""
    result, made_on = tensor.sin(), torch.cuda.current_stream()
    result.register_hook(lambda _: seen.append((made_on, torch.cuda.current_stream())))
    return result


@pytest.mark.parametrize("seed", range(4))
def test_threads_that_build_one_graph_keep_their_streams(sim, seed):
    chance, seen = random.Random(seed), []
    streams = [None, torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    value = ones(4, requires_grad=True)

    def extend():
        stream, step = chance.choice(streams), partial(hooked_sine, seen=seen)
        return step(value) if stream is None else on(stream, step, value)

    with ThreadPoolExecutor(1) as lasting:
        for _ in range(30):
            value = chance.choice(
                [extend, lambda: in_a_thread(extend), lambda: lasting.submit(extend).result()]
            )()
    in_a_thread(value.sum().backward) if seed % 2 else value.sum().backward()
    assert len(seen) == 30
    assert all(made_on == ran_on for made_on, ran_on in seen)


@pytest.mark.parametrize("step", ["kernel", "view"])
def test_tasks_that_take_turns_keep_their_streams(sim, step):
    seen, losses = [], []

    async def forward(stream):
        with torch.cuda.stream(stream):
            value = ones(4, requires_grad=True)
            for _ in range(3):
                await trio.lowlevel.checkpoint()
                if step == "view":
                    value = value.view(4)
                    value.register_hook(lambda _: seen.append((stream, torch.cuda.current_stream())))
                else:
                    value = hooked_sine(value, seen)
            losses.append(value.sum())

    async def main():
        async with trio.open_nursery() as nursery:
            for stream in (side_stream(), torch.cuda.default_stream(), side_stream()):
                nursery.start_soon(forward, stream)

    trio.run(main)
    torch.autograd.backward(losses)
    assert len(seen) == 9
    assert all(made_on == ran_on for made_on, ran_on in seen)


def test_a_leaf_belongs_to_the_thread_that_used_it_first(sim):
    weight, first, second, seen = ones(4, requires_grad=True), torch.cuda.Stream(), torch.cuda.Stream(), []
    on(second, torch.sin, ones(4, requires_grad=True))
    total = in_a_thread(lambda: on(first, torch.sin, weight)) + on(second, torch.cos, weight)
    weight.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    total.sum().backward()
    assert seen == [first]


def test_a_custom_function_keeps_its_callers_stream(sim):
    side, seen = torch.cuda.Stream(), []

    class Aside(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: on(side, torch.clone, tensor))
        backward = staticmethod(lambda ctx, gradient: seen.append(torch.cuda.current_stream()) or gradient)

    on(side, torch.sin, Aside.apply(on(side, torch.sin, ones(4, requires_grad=True)))).sum().backward()
    assert seen == [torch.cuda.default_stream()]


@pytest.mark.parametrize("earlier_nodes", [0, 2, 50])
def test_data_parallel_under_a_side_stream(sim, earlier_nodes):
    for _ in range(earlier_nodes):
        ones(1, requires_grad=True).sin()
    layers = torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    model = torch.nn.DataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with torch.cuda.stream(side_stream()):
        for _ in range(3):
            model(torch.ones(4, 8).pin_memory()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert errors(sim) == []


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor * 2)
    backward = staticmethod(lambda _, gradient: gradient * 2)


def test_a_kept_graph_keeps_the_stream_of_its_accumulator(sim):
    home, side = torch.cuda.current_stream(), torch.cuda.Stream()
    uses = torch.sin, Doubled.apply, lambda weight: weight.t() * 2, lambda weight: torch.cat([weight, weight])
    for use, (earlier, later), is_kept in product(uses, [(home, side), (side, home)], [True, False]):
        weight, seen = ones(2, 2, requires_grad=True), []
        weight.register_post_accumulate_grad_hook(
            lambda _, seen=seen: seen.append(torch.cuda.current_stream())
        )
        torch.cuda.synchronize()
        with torch.cuda.stream(earlier):
            graphs = [use(weight)]
        if not is_kept:
            graphs.clear()
        with torch.cuda.stream(later):
            (weight * 3).sum().backward()
            assert weight.grad.tolist() == [[3, 3], [3, 3]]
        assert seen == [earlier if is_kept else later]
        torch.cuda.synchronize()


def test_a_kept_accumulator_on_another_stream_is_warned_of_unless_that_is_turned_off(sim):
    weight, side = ones(4, requires_grad=True), torch.cuda.Stream()
    kept = weight.sin()
    torch.cuda.synchronize()
    for is_on in (False, True):
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(is_on)
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(side):
            weight.cos().sum().backward()
        assert sum("AccumulateGrad node's stream" in str(each.message) for each in caught) == is_on
    assert kept.grad_fn is not None
