import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from npusim import acl_dtypes
from npusim._layout import dtypes
from npusim.acl_dtypes import AclDataType
from tests.kernels.oracle import TORCH_NUMBERS, name


def test_every_torch_dtype_and_alias_is_described_alike():
    theirs = {key: value for key, value in vars(torch).items() if isinstance(value, torch.dtype)}
    assert len(theirs) > 50
    for key, expected in theirs.items():
        if key == "bit":
            continue
        ours = dtypes.from_name(key)
        assert ours is dtypes.from_name(str(expected))
        assert repr(ours) == repr(expected).replace("torch", "npusim")
        for fact in ("itemsize", "is_floating_point", "is_complex"):
            assert getattr(ours, fact) == getattr(expected, fact), (key, fact)
        if ours in TORCH_NUMBERS:
            assert ours.is_signed == expected.is_signed


def test_copies_are_the_same_object():
    for each in dtypes.ALL:
        assert pickle.loads(pickle.dumps(each)) is copy.deepcopy(each) is each


def outcome(function, *arguments):
    try:
        return str(function(*arguments)).rpartition(".")[2]
    except RuntimeError:
        return "refused"


@pytest.mark.parametrize("first", TORCH_NUMBERS, ids=name)
def test_promotion_is_pytorchs(first):
    for second in [*TORCH_NUMBERS, dtypes.qint8, dtypes.bits8]:
        theirs = getattr(torch, first.name), getattr(torch, second.name)
        assert outcome(dtypes.promote_types, first, second) == outcome(torch.promote_types, *theirs), second
        assert dtypes.can_cast(first, second) == torch.can_cast(*theirs), second


def test_numpy_dtypes_both_ways():
    assert dtypes.bfloat16.numpy == ml_dtypes.bfloat16
    assert dtypes.from_numpy(np.dtype(np.longlong)) is dtypes.int64
    for each in [*TORCH_NUMBERS, dtypes.float6_e2m3, dtypes.float6_e3m2]:
        if each is not dtypes.complex32:
            assert dtypes.from_numpy(each.numpy) is each


def test_what_numpy_and_npusim_do_not_share_is_refused():
    with pytest.raises(TypeError, match="hifloat8"):
        _ = dtypes.hifloat8.numpy
    with pytest.raises(TypeError, match="U3"):
        dtypes.from_numpy(np.dtype("U3"))
    with pytest.raises(ValueError, match="byte order"):
        dtypes.from_numpy(np.dtype("f4").newbyteorder())
    with pytest.raises(TypeError, match="float33"):
        dtypes.from_name("float33")


ACL_VALUES = {
    "float32": 0, "float16": 1, "float64": 11, "bfloat16": 27, "bool": 12,
    "int8": 2, "int16": 6, "int32": 3, "int64": 9, "uint8": 4, "uint16": 7, "uint32": 8, "uint64": 10,
    "complex32": 33, "complex64": 16, "complex128": 17,
    "float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37, "float4_e2m1fn_x2": 40,
    "hifloat8": 34, "float6_e3m2": 38, "float6_e2m3": 39, "float4_e1m2fn_x2": 41,
}  # fmt: skip


@pytest.mark.parametrize("each", dtypes.ALL, ids=name)
def test_acl_tables(each):
    if each.name not in ACL_VALUES:
        with pytest.raises(RuntimeError, match=f"(?i)^{each.name} has not been supported"):
            acl_dtypes.to_acl(each)
        return
    value = ACL_VALUES[each.name]
    assert acl_dtypes.to_acl(each) == value
    assert acl_dtypes.from_acl(value) is (each if hasattr(torch, each.name) else dtypes.uint8)
    assert acl_dtypes.to_argument(each) == 256 + value
    assert acl_dtypes.from_argument(256 + value) is acl_dtypes.from_argument(each) is each


@pytest.mark.parametrize("value", [-1, 13, 29, 30, 5, 1000])
def test_acl_types_without_a_tensor_dtype(value):
    with pytest.raises(RuntimeError, match=f"aclDataType {value} has no tensor dtype"):
        acl_dtypes.from_acl(value)


def test_real_types_and_operator_arguments():
    assert acl_dtypes.to_acl(dtypes.int16, "uint16") is AclDataType.UINT16
    assert acl_dtypes.to_acl(dtypes.uint8, "string") is AclDataType.STRING
    assert acl_dtypes.from_argument(acl_dtypes.to_argument(dtypes.int4)) is dtypes.int4
    with pytest.raises(RuntimeError, match="QInt8 has not been supported"):
        acl_dtypes.to_acl(dtypes.qint8, "uint8")
    with pytest.raises(ValueError, match="'float'"):
        acl_dtypes.to_acl(dtypes.int32, "float")
    with pytest.raises(TypeError, match="34 is neither"):
        acl_dtypes.from_argument(34)
