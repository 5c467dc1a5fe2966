"""Factories, devices and what a tensor says of itself."""

import copy
import enum
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import npusim
from npusim._layout import dtypes
from tests.native.support import assert_same, attempt, tasks

CALLS = """
m.zeros(2, 3, device=d)
m.zeros((), device=d)
m.zeros(size=(2, 0, 3), dtype=m.int8, device=d)
m.zeros(2, -1, device=d)
m.zeros(2.0, device=d)
m.zeros(device=d)
m.zeros(2, dtype="float32", device=d)
m.zeros(2, dtype=int, device=d)
m.zeros(2**62, 2**62, device=d)
m.ones([4], dtype=m.bfloat16, device=d)
m.ones(np.int64(2), dtype=m.complex64, device=d)
m.empty(2, 3, 4, 5, memory_format=m.channels_last, device=d).zero_()
m.empty(2, 3, memory_format=m.channels_last, device=d)
m.empty_strided((2, 3), (1, 4), device=d).fill_(2)
m.empty_strided((2, 3), (1,), device=d)
m.full((2,), 3, device=d)
m.full((2,), True, device=d)
m.full((2,), 1j, device=d)
m.full((2,), 2.7, dtype=m.int32, device=d)
m.full((2,), 300, dtype=m.uint8, device=d)
m.full((2,), "a", device=d)
m.zeros_like(m.ones(2, 3, 4, device=d).permute(2, 0, 1)[::2])
m.ones_like(m.ones(2, 1, device=d).expand(2, 3), dtype=m.int16)
m.full_like(m.ones(2, 3, device=d).t(), 4, memory_format=m.contiguous_format)
m.zeros(3, device=d).expand(2, 3).fill_(2)
m.zeros(3, device=d).fill_(m.tensor(2, device=d))
m.zeros(3, device=d).fill_(m.ones(1, device=d))
m.zeros(3, device=d).copy_(2)
m.arange(5, device=d)
m.arange(2, 11, 4, device=d)
m.arange(5, 0, -2, dtype=m.float16, device=d)
m.arange(0, 1, 0.25, device=d)
m.arange(end=3.5, device=d)
m.arange(3, 3, device=d)
m.arange(2**53, 2**53 + 3, device=d)
m.arange(300, dtype=m.uint8, device=d)
m.arange(0.5, 5, 1.5, dtype=m.int64, device=d)
m.arange(0.5, 5, 1.5, dtype=m.int32, device=d)
m.arange(0, 5, 0.5, dtype=m.int64, device=d)
m.arange(3, 1, device=d)
m.arange(1, 3, 0, device=d)
m.arange(float("inf"), device=d)
m.tensor(3, device=d)
m.tensor([], device=d)
m.tensor([[], []], device=d)
m.tensor([True, False], device=d)
m.tensor([[1, 2.5], (True, 4)], device=d)
m.tensor([1, 2j], device=d)
m.tensor(range(3), device=d)
m.tensor([2**62 + 1], device=d)
m.tensor([2**70], dtype=m.float32, device=d)
m.tensor([0.1, 1e9], dtype=m.float16, device=d)
m.tensor([1.9, -1.9], dtype=m.int32, device=d)
m.tensor([0.0, 0.5], dtype=m.bool, device=d)
m.tensor([-1], dtype=m.uint8, device=d)
m.tensor([256], dtype=m.uint8, device=d)
m.tensor([1j], dtype=m.float32, device=d)
m.tensor([np.float64(1), np.int8(2)], device=d)
m.tensor([m.tensor(1, dtype=m.int16), m.tensor(2, dtype=m.uint8)], device=d)
m.tensor(np.arange(6.0).reshape(2, 3).T, device=d)
m.tensor(np.int16(3), device=d)
m.tensor([[1], [2, 3]], device=d)
m.tensor("text", device=d)
m.tensor(None, device=d)
m.tensor([None], device=d)
m.as_tensor(np.arange(3), dtype=m.float32, device=d)
m.scalar_tensor(3, device=d)
m.scalar_tensor(2.5, dtype=m.bfloat16, device=d)
m.ones(2, 3).t().to(d, m.float16, True, True)
m.ones(2, device=d).to(m.int8, non_blocking=True)
m.ones(2).to(m.ones(1, dtype=m.int32, device=d))
m.ones(2).to(device=d, dtype=m.float64).long()
m.ones(2).to(d, "float16")
m.ones(2, 3, 4, 5, device=d).contiguous(memory_format=m.channels_last)
m.from_numpy(np.arange(12).reshape(3, 4)[1:, ::2])
m.from_numpy(np.arange(3)[::-1])
m.from_numpy(np.array(["a"]))
m.from_numpy([1])
m.from_numpy(m.ones(2, 3)[:1].numpy())
m.transpose(np.ones((2, 2)), 0, 1)
m.clone([1])
""".strip().splitlines()


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("call", CALLS)
def test_factories_match_pytorch(cuda_simulation, call, device):
    expected = attempt(eval, call, {"m": torch, "np": np, "d": "cpu"})
    assert_same(expected, attempt(eval, call, {"m": npusim, "np": np, "d": device}))


@pytest.mark.parametrize("convert", [bool, int, float, complex, len, "{:.2f}".format, [5, 6].__getitem__])
@pytest.mark.parametrize("data", [1, 1.5, [1], [[0]], [], [1, 2]], ids=str)
def test_python_conversions_match_pytorch(simulation, convert, data):
    assert attempt(convert, npusim.tensor(data, device="npu")) == attempt(convert, torch.tensor(data))


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float64", "complex64", "float8_e4m3fn", "float8_e5m2"]
)
def test_finfo_matches_pytorch(name):
    ours, theirs = npusim.finfo(getattr(npusim, name)), torch.finfo(getattr(torch, name))
    for field in ("bits", "min", "max", "eps", "tiny", "resolution", "dtype"):
        assert getattr(ours, field) == pytest.approx(getattr(theirs, field), abs=0)
    assert npusim.iinfo(npusim.int16).min == torch.iinfo(torch.int16).min


def test_members_of_an_int_enum_are_numbers(simulation):
    assert npusim.tensor(list(enum.IntEnum("Label", "a b"))).tolist() == [1, 2]


def test_device_is_a_value_and_a_context(simulation):
    assert npusim.device("npu:1") == npusim.device("npu", 1) == npusim.device(1) != npusim.device("npu")
    assert (str(npusim.device(1)), repr(npusim.device("cpu"))) == ("npu:1", "device(type='cpu')")
    second = npusim.device(1)
    with second:
        assert npusim.empty(1, device="npu").device == second
        with npusim.device(None), npusim.device(-1):
            assert npusim.current_device() == 1
        with npusim.device("npu:0"), second:
            assert npusim.ones(1).npu().get_device() == 1
        assert npusim.current_device() == 1
    assert npusim.current_device() == 0
    assert pickle.loads(pickle.dumps(second)) == second


@pytest.mark.parametrize(
    "device", ["cuda", "npu:2", "npu:-1", "npu:01", "npu:", "", 2, -1, 1.0, ["npu"]], ids=repr
)
def test_a_bad_device_is_a_one_line_error(simulation, device):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)^[^\n]*device[^\n]*$"):
        npusim.empty(1, device=device)
    assert npusim.ones(1, device="npu").item() == 1


def test_autograd_is_refused_by_name(simulation):
    with pytest.raises(npusim.NotSimulatedError, match="requires_grad"):
        npusim.ones(1, requires_grad=True)


def test_empty_is_no_task_and_holds_its_blocks_last_values(simulation):
    npusim.full((4,), 7.0, device="npu")
    x = npusim.empty(4, device="npu")
    assert tasks(simulation) == ["fill_"]
    assert x.tolist() == [7] * 4


def test_printing(simulation):
    assert repr(npusim.tensor([[1, 2], [3, 4]])) == "tensor([[1, 2],\n        [3, 4]])"
    assert (
        repr(npusim.ones(2, device="npu").half()) == "tensor([1., 1.], device='npu:0', dtype=npusim.float16)"
    )
    assert repr(npusim.empty(2, 3, device="meta")) == "tensor(..., device='meta', size=(2, 3))"
    assert repr(npusim.empty(2, 3).shape[1:]) == "npusim.Size([3])"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("device", ["cpu", "npu:1", "meta"])
def test_deep_copies_and_pickles_own_their_memory(simulation, duplicate, device):
    x = npusim.arange(6, dtype=npusim.bfloat16, device=device).view(2, 3).t().rename("a", None)
    y = duplicate(x)
    x.zero_()
    assert (y.device, y.dtype, y.names, y.stride()) == (x.device, x.dtype, x.names, x.stride())
    assert y.is_meta or y.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_names_are_imported_when_first_used():
    script = """
import sys, npusim
assert "numpy" not in sys.modules
assert npusim.ones(2, device="npu").sum().item() == 2
assert not hasattr(npusim, "no_such_name")
assert not {"torch", "npusim.torch", "numba", "ml_dtypes", "rich"} & set(sys.modules)
assert callable(npusim.torch.install)
assert {"Tensor", "Stream", "memory_stats"} <= set(npusim.__all__)
assert all(hasattr(npusim, name) for name in npusim.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_dtype_is_public():
    assert all(getattr(npusim, name) is dtype for name, dtype in dtypes.BY_NAME.items())
