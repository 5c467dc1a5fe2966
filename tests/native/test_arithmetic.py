"""Operators give PyTorch's dtypes, strides, values and error types."""

import random

import numpy as np
import pytest
import torch

import npusim
from tests.native.support import assert_same, attempt, counting, random_shape, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "complex64": 1e-5}
SIGNS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^"]
EXPRESSIONS = [
    *(f"a {sign} b" for sign in [*SIGNS, "==", "!=", "<", "<=", ">", ">="]),
    *(f"b {sign} a" for sign in SIGNS),
    *(f"a.{name}_(b)" for name in ["add", "sub", "mul", "div", "remainder"]),
    "m.add(a, b, alpha=2)",
    "a.sub(b, alpha=0.5)",
    "m.div(a, b, rounding_mode='trunc')",
    "-a",
    "~a",
    "abs(a)",
    "a.sqrt()",
    "m.exp(a)",
]


def random_twins(rng, shape, dtype, device, nonzero=False):
    """Tensors of a shape, with their dimensions in any order in memory, and perhaps with gaps."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    step = rng.choice([1, 1, 2])
    stored = [shape[dim] for dim in order]
    values = (counting((*stored, step)) * 7 + rng.randint(0, 5)) % 5 + nonzero
    if "float" in dtype or "complex" in dtype:
        values = values + 0.25 + (0.5j if "complex" in dtype else 0)
    return [x[..., 0].permute(np.argsort(order).tolist()) for x in twins(values, dtype, device)]


def compare(expression, names, context):
    expected = attempt(eval, expression, {"m": torch} | {name: pair[0] for name, pair in names.items()})
    result = attempt(eval, expression, {"m": npusim} | {name: pair[1] for name, pair in names.items()})
    types = {str(getattr(each, "dtype", "")).partition(".")[2] for each in (expected, names["a"][0])}
    tolerance = max(TOLERANCES.get(name, 1e-12) for name in types)
    if expected is RuntimeError and getattr(result, "dtype", None) is npusim.complex32:
        return  # PyTorch lacks these kernels on the CPU.
    # PyTorch builds these from several steps, which shows in the strides of dimensions of size 1.
    composite = expression in ("a ** b", "b ** a", "b / a", "abs(a)")
    assert_same(expected, result, f"{expression} with {context}", tolerance, all_strides=not composite)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_elementwise_operators_match_pytorch(cuda_simulation, device):
    rng = random.Random(device)
    for _ in range(2500):
        shape = tuple(size or 5 for size in random_shape(rng))
        a = random_twins(rng, shape, rng.choice(DTYPES), device, nonzero=True)
        if rng.random() < 0.3:
            b = [rng.choice([3, 1.5, 2 + 1j] + [True] * (a[0].dtype != torch.bool))] * 2
        else:
            other = [rng.choice([size, size, size, 1]) for size in shape][rng.choice([0, 0, 1, 4]) :]
            b = random_twins(rng, other, rng.choice(DTYPES), device, nonzero=True)
        context = [(x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in (a[0], b[0])]
        compare(rng.choice(EXPRESSIONS), {"a": a, "b": b}, context)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_reductions_match_pytorch(cuda_simulation, device):
    rng = random.Random(device)
    for _ in range(800):
        shape, dtype = random_shape(rng, 3), rng.choice(DTYPES)
        dims = rng.choice([rng.randint(-3, 2), (0, -1) if len(shape) > 1 or all(shape) else 0])
        name = rng.choice(["sum", "sum", "mean", "all", "any"] + ["amax", "amin"] * ("complex" not in dtype))
        calls = [f"a.{name}()", f"m.{name}(a, {dims})", f"a.{name}({dims}, keepdim=True)", "a.max()"]
        expression = rng.choice([*calls, "a.sum(dtype=m.float64)"])
        compare(expression, {"a": random_twins(rng, shape, dtype, device)}, (shape, dtype))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_matmul_matches_pytorch(cuda_simulation, device):
    rng = random.Random(device)
    for _ in range(300):
        # CUDA multiplies no integers.
        dtype, inner = rng.choice(DTYPES[4 if device == "cpu" else 6 :]), rng.randint(1, 3)
        a, b = ([rng.randint(1, 3) for _ in range(rng.randint(0, 4))] for _ in "ab")
        if a and b and rng.random() < 0.9:
            a[-1] = b[max(-2, -len(b))] = inner
        operands = {"a": twins(counting(a) % 5, dtype, device), "b": twins(counting(b) % 3, dtype, device)}
        compare(rng.choice(["a @ b", "m.matmul(a, b)", "a.mm(b)", "m.bmm(a, b)"]), operands, (a, b, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("expression", ["a * 0.1", "a / 0.3", "a + 0.1", "a * a", "a - a[0]"])
def test_narrow_floats_round_exactly_as_pytorch(cuda_simulation, dtype, expression):
    theirs, ours = twins(np.random.default_rng(0).normal(size=500), dtype, "npu")
    assert_same(eval(expression, {"a": theirs}), eval(expression, {"a": ours}))


def test_lazy_views_are_read_and_written_through(cuda_simulation):
    def work(x):
        x.conj().mul_(1 + 2j)
        x.conj().imag.add_(1)
        x[0]._neg_view().conj().fill_(3 - 1j)
        return x.conj() + x._neg_view()

    assert_same(*map(work, twins(counting((2, 3)) * (1 - 3j), "complex64", "npu")))


def test_mixed_devices_are_refused(simulation):
    host, first, second = (npusim.ones(2, 2, device=device) for device in ("cpu", "npu:0", "npu:1"))
    for work in (npusim.add, npusim.matmul, npusim.equal, npusim.Tensor.mul_):
        for a, b in ((host, first), (first, host), (first, second), (first, second[0, 0])):
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                work(a, b)
    with pytest.raises(RuntimeError, match="same device"):
        first + np.ones((2, 2))


def test_a_host_scalar_tensor_meets_any_device_and_is_read_at_the_call():
    with npusim.Simulation(schedule="lazy"):
        scale = npusim.tensor(3.0)
        y = scale * npusim.ones(2, device="npu")
        scale.fill_(7)
        assert y.tolist() == [3, 3]


def test_arrays_and_numpy_numbers_are_operands(simulation):
    x = npusim.ones(2)
    assert (np.float64(2) * x).dtype is npusim.float32
    assert isinstance(np.arange(2) + x, npusim.Tensor)
    assert (x - np.arange(2)).tolist() == [1, 0]
    assert (x == "text") is False


def test_overlapping_operands_are_refused_or_reported():
    with npusim.Simulation(on_finding="collect") as sim:
        x = npusim.ones(4, 4, device="npu")
        with pytest.raises(RuntimeError, match="single memory location"):
            x[1:] += x[:-1]
        with pytest.raises(RuntimeError, match="single memory location"):
            x[0].expand(2, 4).add_(1)
        x[:, ::2] += x[:, 1::2]
        assert not sim.findings
        x[1:, :3] += x[:-1, :3]
    assert [finding.kind for finding in sim.findings] == ["overlap"]


def test_ascend_operators_refuse_the_dtypes_that_it_lacks(simulation):
    x = npusim.empty(2, dtype=npusim.float8_e4m3fnuz, device="npu")
    with pytest.raises(RuntimeError, match="Float8_e4m3fnuz has not been supported"):
        x.fill_(1)


def test_remembered_numbers_keep_their_type_and_the_sign_of_zero(simulation):
    x = npusim.ones(1, device="npu")
    assert [str(x.clone().fill_(zero).item()) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]
    assert [str((x * zero).item()) for zero in (0.0, -0.0)] == ["0.0", "-0.0"]
    assert [(x.long() * one).dtype for one in (1, 1.0)] == [npusim.int64, npusim.float32]
