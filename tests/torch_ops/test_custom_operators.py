import threading

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import npusim
from tests.torch_ops.support import errors, issued, names, ones, options, side_stream, synchronises


def define(schema, kernel, key="CPU"):
    name = "custom::" + schema.partition("(")[0]
    torch.library.define(name, "(" + schema.partition("(")[2])
    torch.library.impl(name, key, kernel)
    return getattr(torch.ops.custom, name.removeprefix("custom::"))


@options(schedule="lazy")
def test_an_operator_with_a_meta_kernel_is_deferred_and_run_once(sim):
    calls = []
    pad = define("pad(Tensor x) -> Tensor", lambda x: calls.append(x.device.type) or torch.cat([x, x + 1]))
    torch.library.register_fake("custom::pad", lambda x: x.new_empty(2 * len(x)))
    with issued(sim) as tasks:
        result = pad(ones(2))
    assert (result.shape, names(tasks)[-1], calls) == ((4,), "custom::pad", [])
    assert (result.tolist(), calls) == ([1, 1, 2, 2], ["cpu"])


@options(schedule="lazy", on_finding="collect")
def test_an_operator_of_unknown_shape_is_right_and_hides_no_race(sim):
    positives = define("positives(Tensor x) -> (Tensor, int)", lambda x: (x[x > 0], len(x)))
    values = torch.arange(4.0, device="cuda")
    for shift, expected in [(1, [1, 2]), (2, [1])]:
        found, count = positives(values - shift)
        assert (found.tolist(), count) == (expected, 4)
    values.mul_(2)
    assert not synchronises(sim, lambda: positives(values))
    with torch.cuda.stream(torch.cuda.Stream()):
        values + 1
    assert errors(sim) == ["stream-race"]


def test_an_operator_that_declares_a_dynamic_shape_synchronises(sim):
    positives = define("positives(Tensor x) -> Tensor", lambda x: x[x > 0])
    torch.library.register_fake(
        "custom::positives", lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size())
    )
    assert synchronises(sim, lambda: positives(ones(3)))
    assert positives(ones(3)).tolist() == [1] * 3


@options(on_finding="collect")
@pytest.mark.parametrize("device_types", [None, "cpu", "cuda"])
def test_a_custom_op_writes_what_it_declares(sim, device_types):
    @torch.library.custom_op("custom::bump", mutates_args=["x"], device_types=device_types)
    def bump(x: torch.Tensor, by: float) -> None:
        x += by

    values = ones(2)
    side = side_stream()
    bump(values, 2.0)
    with torch.cuda.stream(side):
        values + 1
    assert errors(sim) == ["stream-race"]
    assert values.tolist() == [3, 3]


def test_an_untagged_random_operator_leaves_the_cpus_generator_alone(sim):
    noise = define("noise(Tensor x) -> Tensor", torch.rand_like)
    state = torch.get_rng_state()
    assert noise(ones(4)).tolist() != noise(ones(4)).tolist()
    assert torch.equal(state, torch.get_rng_state())


@options(schedule="lazy")
def test_an_operator_may_take_lengths_from_the_host(sim):
    scale = define("scale(Tensor x, Tensor lengths) -> Tensor", torch.mul)
    torch.library.register_fake("custom::scale", lambda x, lengths: torch.empty_like(x))
    lengths = torch.tensor([2, 3])
    result = scale(ones(2), lengths)
    lengths.zero_()
    assert result.tolist() == [2, 3]


def test_a_python_kernel_for_cuda_gets_device_tensors(sim):
    double = define("double(Tensor x) -> Tensor", lambda x: x * (2 if x.is_cuda else 0), "CUDA")
    assert double(ones(2)).tolist() == [2, 2]


def test_an_operator_with_no_kernel_to_run_is_refused_by_name(sim):
    lost = define("lost(Tensor x) -> Tensor", lambda x: x, "XLA")
    with pytest.raises(npusim.NotSimulatedError, match="custom::lost"):
        lost(ones(2))


DRAWS = [
    "torch.rand_like(x)",
    "torch.randn(64)",
    "x.clone().uniform_()",
    "torch.randperm(64).float()",
    "torch.randint(99, (64,)).float()",
    "torch.nn.functional.dropout(x)",
    "torch.bernoulli(x / 2)",
    "torch.ops.custom.inner(x)",
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_operator_does_not_disturb_a_thread_that_draws_meanwhile(sim, draw):
    drawn = []

    def kernel(x):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
        thread.start()
        thread.join()
        return eval(draw)

    define("inner(Tensor x) -> Tensor", torch.rand_like)
    noise = define("noise(Tensor x) -> Tensor", kernel)
    torch.library.register_fake("custom::noise", torch.empty_like)
    torch.manual_seed(0)
    first, second = noise(ones(64)).tolist(), noise(ones(64)).tolist()
    drawn.append(torch.rand(1).item())
    torch.manual_seed(0)
    assert drawn == [torch.rand(1).item() for _ in range(3)]
    assert second != first == noise(ones(64)).tolist()


@options(schedule="eager")
def test_the_programs_dispatch_mode_does_not_see_inside_a_kernel(sim):
    noise = define("noise(Tensor x) -> Tensor", lambda x: torch.rand_like(x) @ x)
    with FlopCounterMode(display=False) as counter:
        noise(ones(4, 4)).cpu()
    assert counter.get_total_flops() == 0


@pytest.mark.filterwarnings("ignore")
def test_a_foreign_kernel_may_call_compiled_operators_on_other_kinds_of_tensor(sim):
    def kernel(x):
        quantized = torch.quantize_per_tensor(x, 0.5, 0, torch.quint8)
        return torch.ops.quantized.add(quantized, quantized, 0.5, 0).dequantize()

    assert define("twice(Tensor x) -> Tensor", kernel)(ones(2)).tolist() == [2, 2]
    pack = torch.ops.quantized.embedding_bag_byte_prepack
    assert torch.equal(pack(ones(2, 4)).cpu(), pack(torch.ones(2, 4)))
