"""The numpy casts against PyTorch, and against en-dtypes for the types that PyTorch lacks."""

import math

import numpy as np
import pytest
import torch

from npusim._kernels import can_be_undefined, copy_kernel, from_scalar, from_values, pack, to_values, unpack
from npusim._layout import dtypes
from tests.kernels.oracle import (
    NUMBERS,
    TORCH_NUMBERS,
    from_torch,
    is_defined,
    name,
    raw,
    samples,
    to_torch,
    torch_cast,
)

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:ComplexHalf", "ignore:Casting complex values to real"
)

INTEGERS = [each for each in NUMBERS if each.kind in ("signed", "unsigned")]


def cast(array, to, of, **options):
    result = np.empty(array.shape, to.carrier)
    return result, copy_kernel(to, of, nbytes=0, **options)(result, array)


def assert_same_bits(ours, theirs, to, of):
    """PyTorch has two NaNs for bfloat16, and which a wide float gets depends on the CPU and the layout."""
    if to is dtypes.bfloat16 and of in (dtypes.float32, dtypes.float64):
        ours, theirs = (np.where(bits == 0xFFFF, 0x7FC0, bits) for bits in (ours, theirs))
    assert np.array_equal(raw(ours), raw(theirs)), f"{of} to {to}"


@pytest.mark.parametrize("of", TORCH_NUMBERS, ids=name)
def test_every_cast_equals_pytorchs(of):
    values = samples(of)
    for to in TORCH_NUMBERS:
        defined = is_defined(values, to, of)
        ours, undefined = cast(values, to, of)
        assert not undefined
        assert_same_bits(ours[defined], torch_cast(values, to, of)[defined], to, of)


@pytest.mark.parametrize("of", [dtypes.int8, dtypes.bfloat16, dtypes.float64, dtypes.complex32], ids=name)
def test_lazy_negation_and_conjugation_follow_the_cast(of):
    values = from_values(np.array([0, 1 + 2j, -128 - 3j, 100.5]), of)
    for to in TORCH_NUMBERS:
        for conj, neg in ((True, False), (False, True), (True, True)):
            view = to_torch(values, of)
            view = view.conj() if conj else view
            view = view._neg_view() if neg else view
            try:
                theirs = torch.empty(4, dtype=getattr(torch, to.name)).copy_(view)
            except NotImplementedError:
                if to is dtypes.complex32:
                    continue  # Only PyTorch's CPU lacks this one.
                with pytest.raises(NotImplementedError, match=to.scalar_type):
                    copy_kernel(to, of, neg=neg)
                continue
            ours, _ = cast(values, to, of, conj=conj and of.is_complex, neg=neg)
            defined = is_defined(values, to, of)
            # By value, since PyTorch's vector and scalar loops disagree on the sign of a complex zero.
            assert np.array_equal(*(to_values(bits[defined], to) for bits in (ours, from_torch(theirs, to))))


@pytest.mark.parametrize("of", [dtypes.float16, dtypes.float32, dtypes.float64, dtypes.float8_e5m2], ids=name)
def test_the_device_flags_exactly_the_undefined_casts(of):
    values = samples(of)
    numbers = to_values(values, of)
    for to in INTEGERS:
        assert can_be_undefined(to, of)
        defined = is_defined(values, to, of)
        assert not cast(values[defined], to, of, on_device=True)[1]
        rest, sizes = values[~defined], numbers[~defined]
        for side in (np.isnan(sizes), sizes > 0, sizes < 0):
            nearest = rest[side][np.argsort(np.abs(sizes[side]))[:1]]
            assert cast(nearest, to, of, on_device=True)[1], (to, nearest)


def test_the_device_saturates_int32():
    values = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, -1.9], np.float32)
    result, undefined = cast(values, dtypes.int32, dtypes.float32, on_device=True)
    assert undefined
    assert result.tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), -1]


def test_narrowing_integers_is_defined():
    result, undefined = cast(np.array([300, -1]), dtypes.uint8, dtypes.int64, on_device=True)
    assert result.tolist() == [44, 255]
    assert not undefined and not can_be_undefined(dtypes.uint8, dtypes.int64)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 1, 2), (1,) * 62 + (2, 2)], ids=len)
def test_degenerate_and_broadcast_arrays(shape):
    for of in NUMBERS:
        one = np.broadcast_to(from_scalar(2, of), shape)
        for to in NUMBERS:
            result, _ = cast(one, to, of, on_device=True)
            assert result.shape == shape
            assert (to_values(result, to) == (1 if dtypes.bool in (to, of) else 2)).all()


@pytest.mark.parametrize("each", [dtypes.float4_e2m1fn_x2, dtypes.bits8, dtypes.qint8], ids=name)
def test_storage_types_are_copied_but_not_cast(each):
    values = np.arange(100).astype(each.carrier)
    assert np.array_equal(cast(values, each, each)[0], values)
    for pair in ((each, dtypes.float32), (dtypes.float32, each)):
        with pytest.raises(NotImplementedError, match=f"not implemented for '{each.scalar_type}'"):
            copy_kernel(*pair)


def rounding_samples():
    return np.r_[samples(dtypes.float32), to_values(samples(dtypes.bfloat16), dtypes.bfloat16)]


@pytest.mark.parametrize("each", [dtypes.hifloat8, dtypes.float6_e2m3, dtypes.float6_e3m2], ids=name)
def test_ascend_floats_equal_en_dtypes(each):
    theirs = getattr(pytest.importorskip("en_dtypes"), each.name)
    codes = np.arange(256 if each is dtypes.hifloat8 else 64, dtype=np.uint8)
    with np.errstate(all="ignore"):
        values, expected = codes.view(theirs).astype(np.float32), rounding_samples().astype(theirs)
    assert np.array_equal(from_values(rounding_samples(), each), expected.view(np.uint8))
    assert np.array_equal(to_values(codes, each), values, equal_nan=True)
    for to in TORCH_NUMBERS:
        defined = is_defined(codes, to, each) & ~np.isnan(values)
        assert_same_bits(
            cast(codes, to, each)[0][defined], torch_cast(values, to, dtypes.float32)[defined], to, each
        )


@pytest.mark.parametrize("each", [dtypes.float4_e2m1fn_x2, dtypes.float4_e1m2fn_x2], ids=name)
def test_fp4_equals_en_dtypes(each):
    theirs = getattr(pytest.importorskip("en_dtypes"), each.name.removesuffix("fn_x2"))
    values = np.repeat(rounding_samples(), 2)[1:-1]
    with np.errstate(all="ignore"):
        expected = values.astype(theirs).astype(np.float32)
    assert np.array_equal(raw(unpack(pack(values, each), each)), raw(expected))


def test_hifloat8_worked_examples():
    codes = from_values(
        np.array([32768, 40000, 41000, -np.inf, np.nan, 2.0**-22, -0.0, 1.0625]), dtypes.hifloat8
    )
    assert codes.tolist() == [0x6E, 0x6E, 0x6F, 0xEF, 0x80, 1, 0, 0x09]


def test_packing():
    assert pack(np.array([[0.5, -6.0], [100.0, 0.25]]), dtypes.float4_e2m1fn_x2).tolist() == [[0xF1], [0x07]]
    assert unpack(pack(np.arange(-8, 8), dtypes.int4), dtypes.int4).tolist() == list(range(-8, 8))
    with pytest.raises(RuntimeError, match="must be even"):
        pack(np.zeros((2, 3)), dtypes.int4)
    with pytest.raises(RuntimeError, match="at least one dimension"):
        unpack(np.zeros((), np.uint8), dtypes.int4)


@pytest.mark.parametrize("to", TORCH_NUMBERS, ids=name)
def test_scalars_convert_and_overflow_as_fill_does(to):
    integers = [
        True,
        0,
        -1,
        -129,
        -255,
        -256,
        300,
        70000,
        2**31,
        2**63,
        -(2**63),
        2**64,
        2**24 + 1,
        2**60 + 2**36 + 1,
    ]
    floats = [0.0, -0.0, 0.1, -1.5, 255.5, 65510.0, 1e5, 1e39, 1e-50, math.inf, -math.inf, math.nan]
    for value in [*integers, *floats, 1j, 2 + 0j, 1e39 + 0j, np.float32(1.5), np.int64(7)]:
        try:
            theirs = from_torch(torch.empty(2, dtype=getattr(torch, to.name)).fill_(value), to)[:1]
        except (RuntimeError, OverflowError) as refusal:
            with pytest.raises(type(refusal)):
                from_scalar(value, to)
        else:
            ours = from_scalar(value, to)
            assert ours.shape == () and ours.dtype == to.carrier
            assert np.array_equal(to_values(ours[None], to), to_values(theirs, to), equal_nan=True), value
