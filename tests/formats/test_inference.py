import pytest

from npusim._layout import contiguous, dtypes, strided
from npusim._support import warning
from npusim.formats import Format, inference

F, HALF = Format, dtypes.float16


def describe(shape, format=None):
    return inference.describe(contiguous(shape, HALF), format)


@pytest.mark.parametrize(
    ("shape", "asked", "got"),
    [
        ((2,) * 3, None, F.ND),
        ((2,) * 4, None, F.NCHW),
        ((2,) * 5, None, F.NCDHW),
        ((2,) * 6, None, F.ND),
        ((2,) * 3, F.NCDHW, F.ND),
        ((2,) * 4, F.NCDHW, F.NCHW),
        ((2,) * 5, F.NCHW, F.ND),
        ((2,) * 4, F.ND, F.NCHW),
        ((2,) * 4, F.NDC1HWC0, F.NCHW),
        ((2,) * 4, F.FRACTAL_NZ, F.FRACTAL_NZ),
        ((2,) * 4, F.NHWC, F.NHWC),
        ((), F.NC1HWC0, F.ND),
        ((1,), F.FRACTAL_NZ_C0_16, F.ND),
        ((1,), F.NC1HWC0, F.NC1HWC0),
    ],
)
def test_the_format_of_a_new_tensor(shape, asked, got):
    assert describe(shape, asked).format is got


def test_nz_below_rank_two_gives_nd_with_one_warning():
    warning.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="at least 2 dimensions") as caught:
        assert [describe((7,), F.FRACTAL_NZ).format for _ in range(2)] == [F.ND, F.ND]
    assert len(caught) == 1


def test_a_view_matches_only_if_it_is_the_base():
    descriptor = describe((2, 32, 3, 4), F.NC1HWC0)
    assert inference.matches(descriptor, descriptor.base, 0)
    assert not inference.matches(descriptor, descriptor.base, 16)
    assert not inference.matches(descriptor, contiguous((2, 32, 12), HALF), 0)
    unpadded = describe((2,) * 5, F.NDHWC)
    assert inference.matches(unpadded, unpadded.base, 16)


@pytest.mark.parametrize(
    ("shape", "offset", "format"),
    [
        ((2, 48, 3, 4), 0, F.NC1HWC0),
        ((2, 16, 3, 4), 16 * 12, F.NC1HWC0),
        ((2, 16, 3, 4), 8 * 12, F.NCHW),
        ((2, 8, 3, 4), 0, F.NCHW),
        ((2, 16, 2, 4), 0, F.NCHW),
        ((1, 16, 3, 4), 0, F.NCHW),  # contiguous, so not a channel slice
    ],
)
def test_operators_take_whole_channel_blocks_in_place(shape, offset, format):
    descriptor = describe((2, 48, 3, 4), F.NC1HWC0)
    assert (
        inference.operand_format(descriptor, strided(shape, descriptor.base.strides, HALF), offset) is format
    )


def test_the_format_of_a_contiguous_copy():
    volume = describe((2,) * 5, F.NDC1HWC0)
    assert inference.guess_format_when_contiguous(volume, contiguous((2,) * 4, HALF)) is F.NCHW
    assert inference.guess_format_when_contiguous(volume, contiguous((1,) * 6, HALF)) is F.NCDHW
    empty = describe((0, 2, 2, 2))
    assert inference.guess_format_when_contiguous(empty, empty.base) is F.ND


def test_ranks_that_a_format_cannot_describe():
    def leaving(descriptor):
        return [rank for rank in range(7) if inference.rank_leaves_format(descriptor, (1,) * rank)]

    assert leaving(describe((2,) * 4, F.FRACTAL_Z)) == [5, 6]
    assert leaving(describe((2,) * 5, F.NDHWC)) == [0, 1, 2, 3, 4, 6]
    assert leaving(describe((2, 2), F.FRACTAL_NZ)) == []
