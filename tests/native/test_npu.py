"""What torch_npu adds: storage formats, its own dtypes, and cube math types."""

import numpy as np
import pytest

import npusim
from npusim._support import npu_options
from tests.native.support import counting, tasks

pytestmark = pytest.mark.usefixtures("simulation")


@pytest.fixture(autouse=True)
def default_options(monkeypatch):
    monkeypatch.setattr(npu_options, "_values", dict(npu_options._values))


def blocked(shape=(2, 20, 3, 4), format=npusim.Format.NC1HWC0):
    return npusim.npu_format_cast(npusim.tensor(counting(shape), dtype=npusim.float32, device="npu"), format)


def test_operators_convert_a_private_format_and_back(simulation):
    x, expected = blocked(), counting((2, 20, 3, 4))
    assert x.untyped_storage().nbytes() == 2 * 32 * 3 * 4 * 4
    x[:, 17:] += x[:, :3]
    assert [name.partition(" ")[0] for name in tasks(simulation)[2:5]] == ["TransData", "add", "TransData"]
    expected[:, 17:] += expected[:, :3]
    assert x.tolist() == expected.tolist()
    assert x.sum().item() == expected.sum()
    assert npusim.get_npu_format(x) == 3


def test_a_kernel_can_write_two_views_of_one_private_storage():
    x = blocked((2, 3), npusim.Format.FRACTAL_NZ)
    npusim.launch(lambda first, second: (first.fill(1), second.fill(2)), writes=list(x))
    assert x.tolist() == [[1] * 3, [2] * 3]


def test_the_in_place_format_cast_leaves_other_views_behind():
    x = npusim.zeros(20, 40, device="npu")
    row = x[0]
    assert x.npu_format_cast_(npusim.empty_with_format((2, 2), acl_format=29)) is x
    x.fill_(1)
    assert (npusim.get_npu_format(x), npusim.get_npu_format(row), row.sum().item()) == (29, 2, 0)


def test_a_view_of_a_rank_that_the_format_cannot_have_is_a_copy(recwarn):
    x, shape, strides = blocked(), (1, 2, 20, 3, 4), (480, 240, 12, 4, 1)
    assert npusim.get_npu_format(x.as_strided(shape, strides)) == npusim.Format.NCHW
    with pytest.raises(RuntimeError, match="in place"):
        x.as_strided_(shape, strides)
    assert x.as_strided_((2,), (12,), 1).tolist() == [1, 13]


def test_results_keep_a_private_format_only_if_allowed():
    x = blocked()
    assert npusim.get_npu_format(x + 1) == npusim.Format.NCHW
    npusim.config.allow_internal_format = True
    assert npusim.get_npu_format(x + 1) == npusim.Format.NC1HWC0
    assert (x + 1).tolist() == (counting(x.shape) + 1).tolist()


def test_hifloat8_travels_in_bytes():
    x = npusim.tensor([1.0, 40000, 41000, float("nan")], device="npu")
    codes = npusim.npu_dtype_cast(x, npusim.hifloat8)
    assert (codes.dtype, codes.tolist()[2:]) == (npusim.uint8, [0x6F, 0x80])
    assert npusim.npu_dtype_cast(x, 290).tolist() == codes.tolist()
    back = npusim.npu_dtype_cast(codes, npusim.float32, input_dtype=npusim.hifloat8)
    np.testing.assert_array_equal(back.tolist(), [1, 32768, np.inf, np.nan])


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (npusim.float4_e2m1fn_x2, [0.5, -1, 1.5, 6]),
        (npusim.float4_e1m2fn_x2, [0.25, -1, 1.5, 1.75]),
        (npusim.int4, [0, -1, 1, 7]),
    ],
)
def test_four_bit_types_are_packed_along_the_last_dimension(dtype, expected):
    x = npusim.tensor([[0.3, -1, 1.6, 7]], device="npu")
    packed = npusim.npu_dtype_cast(x, dtype)
    assert (packed.shape, packed.itemsize) == ((1, 2), 1)
    assert npusim.npu_dtype_cast(packed, npusim.float16, input_dtype=dtype).tolist() == [expected]
    with pytest.raises(RuntimeError, match="must be even"):
        npusim.npu_dtype_cast(x[:, 1:], dtype)


def test_dtype_cast_refusals():
    x = npusim.ones(2, device="npu")
    with pytest.raises(RuntimeError, match="has not been supported"):
        npusim.npu_dtype_cast(x, npusim.float8_e5m2fnuz)
    with pytest.raises(RuntimeError, match="cannot hold"):
        npusim.npu_dtype_cast(x, npusim.float16, input_dtype=npusim.hifloat8)
    with pytest.raises(RuntimeError, match="on the device"):
        npusim.npu_dtype_cast(x.cpu(), npusim.float16)


def products(device="npu"):
    """Products by one: of a number that needs 13 significant bits, and of one past float16's range."""
    column = npusim.tensor([[1 + 2**-12], [2.0**20]], device=device)
    return (column @ npusim.ones(1, 1, device=device)).view(2).tolist()


EXACT, HF32, FP16 = [1 + 2**-12, 2**20], [1, 2**20], [1, np.inf]


@pytest.mark.parametrize(
    ("hf32", "fp16", "kind", "expected"),
    [(False, False, 0, EXACT), (True, False, 3, HF32), (False, True, 2, FP16), (True, True, 1, HF32)],
)
def test_the_two_switches_choose_the_precision_of_matmul(hf32, fp16, kind, expected):
    npusim.matmul.allow_hf32 = hf32
    npusim.set_option({"ACL_PRECISION_MODE": "allow_fp32_to_fp16" if fp16 else "must_keep_origin_dtype"})
    assert (npu_options.cube_math_type(), products(), products("cpu")) == (kind, expected, EXACT)


@pytest.mark.parametrize(("kind", "expected"), list(enumerate([EXACT, HF32, FP16, HF32, EXACT])))
def test_an_explicit_cube_math_type_overrides_them(kind, expected):
    npusim.matmul.allow_hf32 = True
    npusim.matmul.cube_math_type = npusim.CubeMathType(kind)
    assert products() == expected
    npusim.matmul.cube_math_type = None
    assert products() == HF32


def test_grouped_addition_loses_less():
    npusim.set_option({"CUBE_MATH_TYPE": 4})
    terms = npusim.tensor([2.0**25, 1, -(2.0**25)], device="npu")
    assert (terms @ npusim.ones(3, device="npu")).item() == 1


def test_wrong_options_are_named_and_change_nothing():
    with pytest.raises(npusim.ConfigError, match="CUBE_MATH_TYPE must be one of"):
        npusim.set_option({"ALLOW_MATMUL_HF32": "enable", "CUBE_MATH_TYPE": 9})
    with pytest.raises(npusim.ConfigError, match="'ACL_DEBUG_DIR' is not simulated"):
        npusim.set_option({"ACL_DEBUG_DIR": "."})
    with pytest.raises(AttributeError, match="allow_tf32"):
        npusim.matmul.allow_tf32 = True
    assert not npusim.matmul.allow_hf32
