"""The byte layouts of the formats: worked examples, and every element against the formula for its format."""

import math

import numpy as np
import pytest

from npusim._layout import contiguous, dtypes, strided
from npusim.formats import Descriptor, Format, as_format, packing, storage_shape

F = Format


def packed(values, format):
    base = contiguous(values.shape, dtypes.from_numpy(values.dtype))
    descriptor = Descriptor(base, format, storage_shape(base.shape, format, base.itemsize))
    physical = np.full(descriptor.nbytes, 0xAA, np.uint8)
    packing.pack(descriptor, physical, values.reshape(-1).view(np.uint8))
    return descriptor, physical


@pytest.mark.parametrize(
    ("format", "dtype", "shape", "stored_shape", "index", "flat"),
    [
        (F.NC1HWC0, "float32", (2, 20, 3, 4), (2, 2, 3, 4, 16), (1, 17, 2, 1), 721),
        (F.NC1HWC0, "int8", (3, 5), (1, 1, 5, 1, 16), (2, 4), 66),
        (F.FRACTAL_Z, "float32", (20, 18, 3, 3), (18, 2, 16, 16), (17, 16, 1, 2), 7440),
        (F.FRACTAL_Z, "float16", (64, 3, 7, 7), (49, 4, 16, 16), (5, 2, 0, 1), 1106),
        (F.FRACTAL_NZ, "float16", (20, 40), (3, 2, 16, 16), (17, 35), 1299),
        (F.FRACTAL_NZ, "int8", (2, 17, 33), (2, 2, 2, 16, 32), (1, 3, 32), 3168),
        (F.NDC1HWC0, "float32", (2, 20, 3, 4, 5), (2, 3, 2, 4, 5, 16), (1, 17, 2, 0, 3), 3569),
        (F.NDC1HWC0, "float32", (1, 3, 2, 2, 2), (1, 2, 1, 2, 2, 16), (0, 2, 1, 0, 1), 82),
        (F.FRACTAL_Z_3D, "float32", (20, 18, 2, 3, 3), (36, 2, 16, 16), (17, 16, 1, 0, 2), 15120),
        (F.FRACTAL_Z_3D, "float32", (8, 3, 3, 3, 3), (27, 1, 16, 16), (5, 2, 1, 1, 1), 3410),
        (F.NDHWC, "float32", (2, 3, 4, 5, 6), (2, 4, 5, 6, 3), (1, 2, 0, 1, 3), 389),
        (F.NDHWC, "float32", (1, 8, 2, 2, 2), (1, 2, 2, 2, 8), (0, 5, 1, 0, 1), 45),
    ],
)
def test_worked_examples(format, dtype, shape, stored_shape, index, flat):
    values = np.zeros(shape, dtype)
    values[index] = 1
    descriptor, physical = packed(values, format)
    assert descriptor.storage_shape == stored_shape
    assert np.flatnonzero(physical.view(dtype)).tolist() == [flat]


def stored_index(format, shape, itemsize):
    """Where each logical element lands, by Huawei's formulas."""
    if format.is_nz:
        k = {F.FRACTAL_NZ: 32 if itemsize == 1 else 16}.get(format) or int(format.name.rpartition("_")[2])
        *batch, m, n = np.indices(shape + (1,) * (2 - len(shape)))
        return (*batch, n // k, m // 16, m % 16, n % k)
    if format in (F.NC1HWC0, F.FRACTAL_Z):
        shape = shape if len(shape) == 4 else (1, *shape) + (1,) * (3 - len(shape))
        n, c, h, w = np.indices(shape)
        if format is F.NC1HWC0:
            return n, c // 16, h, w, c % 16
        return ((c // 16) * shape[2] + h) * shape[3] + w, n // 16, n % 16, c % 16
    n, c, d, h, w = np.indices(shape)
    if format is F.FRACTAL_Z_3D:
        return ((d * -(-shape[1] // 16) + c // 16) * shape[3] + h) * shape[4] + w, n // 16, n % 16, c % 16
    return (n, d, c // 16, h, w, c % 16) if format is F.NDC1HWC0 else (n, d, h, w, c)


@pytest.mark.parametrize(
    "format", [each for each in F if each.value in (3, 4, 27, 29, 32, 33, 50, 51, 52, 53)]
)
def test_every_element_lands_by_formula_and_comes_back(format):
    rng = np.random.default_rng(format.value)
    for _ in range(40):
        rank = 5 if format.base is F.NCDHW else rng.integers(5)
        shape = [int(size) for size in rng.choice([1, 2, 3], rank)]
        for dim in range(rank)[-2:] if format.is_nz else range(rank)[:2]:
            shape[dim] = int(rng.choice([1, 5, 15, 16, 17, 32, 33, 47]))
        values = rng.integers(1, 128, shape).astype(rng.choice(["int8", "float16", "float32", "complex128"]))
        descriptor, physical = packed(values, format)

        want = np.zeros(descriptor.storage_shape, values.dtype)
        index = stored_index(format, values.shape, values.itemsize)
        want[index] = values.reshape(index[0].shape)
        assert physical.tobytes() == want.tobytes(), shape

        plain = np.empty(values.nbytes, np.uint8)
        packing.unpack(descriptor, physical, plain)
        assert plain.tobytes() == values.tobytes()


def test_a_permuted_base_is_stored_by_logical_index():
    memory = np.arange(math.prod((3, 2, 5, 18)), dtype=np.int32)
    base = strided((2, 3, 18, 5), (90, 180, 1, 18), dtypes.int32)
    descriptor = Descriptor(base, F.FRACTAL_NZ, storage_shape(base.shape, F.FRACTAL_NZ, 4))
    physical, plain = np.empty(descriptor.nbytes, np.uint8), np.empty(base.nbytes, np.uint8)
    packing.pack(descriptor, physical, memory.view(np.uint8))
    packing.unpack(descriptor, physical, plain)
    logical = memory.reshape(3, 2, 5, 18).transpose(1, 0, 3, 2).copy()
    assert physical.tobytes() == packed(logical, F.FRACTAL_NZ)[1].tobytes()
    assert plain.tobytes() == memory.tobytes()


def test_base_formats_are_only_labels():
    assert storage_shape((2, 3, 4, 5), F.NHWC, 4) == (2, 3, 4, 5)
    assert storage_shape((2, 3, 4, 5, 6), F.NCDHW, 4) == (2, 3, 4, 5, 6)
    assert storage_shape((3, 5), F.NCHW, 4) == (1, 3, 5, 1)


@pytest.mark.parametrize(
    ("format", "rank"),
    [(F.NDHWC, 4), (F.NDC1HWC0, 4), (F.FRACTAL_Z_3D, 4), (F.NCDHW, 4), (F.NHWC, 3), (F.NC1HWC0, 5)],
)
def test_an_unsuitable_rank_is_refused(format, rank):
    with pytest.raises(RuntimeError, match=f"{format.name} needs a tensor of rank"):
        storage_shape((2,) * rank, format, 4)


@pytest.mark.parametrize("number", [-1, 12, 16, 35, 47, 99])
def test_formats_that_are_only_names_are_refused(number):
    with pytest.raises(RuntimeError, match="unknown format type"):
        as_format(number)
