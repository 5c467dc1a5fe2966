import pytest
import torch

from npusim._layout import contiguous, dtypes, strided
from npusim._layout.lowering import Lowering, lower


@pytest.mark.parametrize(
    ("shape", "view", "want"),
    [
        ((4, 6, 8), lambda x: x.view(24, 8)[3:], Lowering.RESHAPE),
        ((4, 6, 8), lambda x: x.permute(2, 0, 1), Lowering.PERMUTE),
        ((4, 6, 8), lambda x: x.view(24, 8).t(), Lowering.PERMUTE),
        ((4, 6, 8), lambda x: x[1:, 2:5, :7], Lowering.SLICE),
        ((4, 6, 8), lambda x: x[:, 2], Lowering.SELECT),
        ((4, 6, 8), lambda x: x[..., 7], Lowering.SELECT),
        ((4, 6, 8), lambda x: x[1::2, ::3], Lowering.INDEXING),
        ((4, 1, 8), lambda x: x.expand(3, 4, 5, 8), Lowering.BROADCAST),
        ((4, 6, 8), lambda x: x[2].t(), Lowering.DENSE),
        ((24,), lambda x: x.as_strided((2, 3), (1, 2), 5), Lowering.DENSE),
        ((8,), lambda x: x.as_strided((2, 2), (4, 1)), Lowering.GATHER),
        ((2, 4), lambda x: x.as_strided((2, 2), (4, 1), 2), Lowering.SLICE),
        ((3, 4), lambda x: x.as_strided((2, 2), (4, 1), 3), Lowering.GATHER),  # wraps round a row's end
        ((4, 6, 8), lambda x: x[..., ::2], Lowering.GATHER),  # a step on the last axis
        ((4, 6, 8), lambda x: x[::2, :3], Lowering.GATHER),  # an unstepped axis that is not whole
        ((4, 6, 8), lambda x: x[:, :1].expand(4, 6, 8), Lowering.GATHER),  # a slice, then a broadcast
        ((4, 6, 8), lambda x: x[:, :3].transpose(0, 1), Lowering.GATHER),
        ((4, 6, 8), lambda x: x[1:, 2], Lowering.GATHER),
    ],
)
def test_views_are_recognised(shape, view, want):
    tensor = view(torch.empty(shape))
    layout = strided(tuple(tensor.shape), tensor.stride(), dtypes.float32)
    assert lower(layout, tensor.storage_offset(), contiguous(shape, dtypes.float32)) is want


def test_without_a_base_only_dense_permutations_avoid_a_gather():
    assert lower(strided((2, 2), (1, 2), dtypes.float32), 0, None) is Lowering.DENSE
    assert lower(strided((2, 2), (4, 1), dtypes.float32), 0, None) is Lowering.GATHER
