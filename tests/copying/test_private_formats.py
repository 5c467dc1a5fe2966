"""Casts, copies and views across NPU formats."""

import itertools
import random

import numpy as np
import pytest

import npusim
from npusim._support import warning
from npusim._tensors import copying
from npusim.formats import Format
from tests.copying.support import SCHEDULES, counting, kinds, placed, settle, steps_of, values

F = Format
BY_RANK = {
    2: [F.FRACTAL_NZ, F.FRACTAL_NZ_C0_4, F.NC1HWC0, F.FRACTAL_Z],
    4: [F.FRACTAL_NZ, F.FRACTAL_NZ_C0_32, F.NC1HWC0, F.FRACTAL_Z],
    5: [F.FRACTAL_NZ, F.NDHWC, F.NDC1HWC0, F.FRACTAL_Z_3D],
}
TO_NZ, FROM_NZ = "TransData (ND -> FRACTAL_NZ)", "TransData (FRACTAL_NZ -> ND)"


def in_format(array, format, device="npu"):
    return npusim.npu_format_cast(placed(array, device), format)


def test_a_cast_makes_real_padded_bytes_in_simulated_time():
    with npusim.Simulation() as sim:
        plain = placed(counting(2, 20, 3, 4), "npu")
        blocked = npusim.npu_format_cast(plain, F.NC1HWC0)
        npusim.synchronize()
        assert (npusim.get_npu_format(plain), npusim.get_npu_format(blocked)) == (F.NCHW, F.NC1HWC0)
        assert (blocked.shape, blocked.stride()) == (plain.shape, plain.stride())
        stored = blocked.storage.bytes().view(np.float32)
        assert stored.size == 2 * 2 * 3 * 4 * 16 and stored[721] == counting(2, 20, 3, 4)[1, 17, 2, 1]
        (task,) = [record for record in sim.trace if record.engine == "compute"]
        assert task.name == "TransData (NCHW -> NC1HWC0)" and task.end > task.start


def test_casts_that_move_nothing_return_their_input():
    with npusim.Simulation() as sim:
        plain, blocked = placed(counting(3, 5), "npu"), in_format(counting(3, 5), F.FRACTAL_NZ)
        with steps_of(sim) as steps:
            assert npusim.npu_format_cast(blocked, F.FRACTAL_NZ) is blocked
            assert npusim.npu_format_cast(plain, F.NCDHW) is plain
        assert steps == [] and npusim.get_npu_format(plain[0]) == F.NCDHW


def test_private_formats_convert_directly_only_within_a_group():
    with npusim.Simulation():
        blocked = in_format(counting(17, 3, 2, 2), F.NC1HWC0)
        assert (values(npusim.npu_format_cast(blocked, F.FRACTAL_Z)) == counting(17, 3, 2, 2)).all()
        with pytest.raises(RuntimeError, match="unsupported cast"):
            npusim.npu_format_cast(blocked, F.FRACTAL_NZ)
        with pytest.raises(RuntimeError, match="on the cpu"):
            npusim.npu_format_cast(blocked.cpu(), F.FRACTAL_Z)


@pytest.mark.parametrize(
    ("size", "view", "format"),
    [
        (800, lambda x: x.reshape(20, 40), F.FRACTAL_NZ),
        (800, lambda x: x.reshape(20, 40).T, F.FRACTAL_NZ),
        (800, lambda x: x.reshape(20, 40)[3:, ::2], F.FRACTAL_NZ),
        (800, lambda x: x.reshape(20, 40)[:17], F.FRACTAL_NZ),
        (120, lambda x: x.reshape(2, 3, 4, 5), F.NC1HWC0),
        (120, lambda x: x.reshape(2, 3, 4, 5).swapaxes(0, 2), F.FRACTAL_Z),
        (120, lambda x: x.reshape(2, 3, 4, 5).swapaxes(0, 2), F.FRACTAL_NZ),
        (720, lambda x: x.reshape(2, 3, 4, 5, 6), F.NDC1HWC0),
        (720, lambda x: x.reshape(2, 3, 4, 5, 6)[1:, :, 1:], F.NDHWC),
    ],
)
def test_a_view_is_blocked_by_its_own_shape(size, view, format):
    with npusim.Simulation():
        expected = view(counting(size))
        blocked = npusim.npu_format_cast(view(placed(counting(size), "npu")), format)
        whole = in_format(expected.copy(), format)
        assert npusim.get_npu_format(blocked) == format and (values(blocked) == expected).all()
        npusim.synchronize()
        assert blocked.storage.bytes().tobytes() == whole.storage.bytes().tobytes()


def test_a_cast_of_a_slice_reads_no_other_rows():
    with npusim.Simulation() as sim:
        x = placed(counting(20, 40), "npu")
        with npusim.stream(npusim.Stream()):
            x[10:].zero_()
        npusim.npu_format_cast(x[:10], F.FRACTAL_NZ)
    assert not sim.findings


def test_a_cast_out_of_a_private_format_keeps_the_view():
    with npusim.Simulation():
        plain = npusim.npu_format_cast(in_format(counting(20, 40), F.FRACTAL_NZ)[3:, ::2], F.ND)
        assert (plain.stride(), plain.storage_offset()) == ((40, 2), 120)
        assert (values(plain) == counting(20, 40)[3:, ::2]).all()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rows", [slice(None), slice(1, 3)])
def test_a_casting_copy_from_another_device_is_ordered_before_the_conversion_back(schedule, rows):
    with npusim.Simulation(devices=2, schedule=schedule):
        blocked, expected = in_format(counting(4, 2), F.FRACTAL_NZ, "npu:0"), counting(4, 2)
        blocked[rows] = npusim.full((2,), -1, dtype=npusim.half, device="npu:1")
        expected[rows] = -1
        assert (values(blocked) == expected).all()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_random_copies_across_formats_views_and_places_equal_numpys(schedule):
    rng = random.Random(schedule)

    def operand(shape, box):
        array = (counting(*shape) % 97 + rng.randrange(20)).astype(rng.choice(["float32", "float32", "int8"]))
        where = rng.choice(["pageable", "pinned", "npu:0", "npu:0", "npu:0", "npu:0", "npu:1"])
        whole = placed(array, where)
        if where.startswith("npu") and rng.random() < 0.8:
            whole = npusim.npu_format_cast(whole, rng.choice(BY_RANK[len(shape)][: rng.choice([1, 4])]))
        starts = [rng.randint(0, size - part) for size, part in zip(shape, box, strict=True)]
        return whole, array, tuple(slice(a, a + n) for a, n in zip(starts, box, strict=True))

    with npusim.Simulation(schedule=schedule, devices=2) as sim:
        for _ in range(120):
            rank = rng.choice(list(BY_RANK))
            box = [rng.choice([1, 3, 16, 17] if dim < 2 else [1, 2, 3]) for dim in range(rank)]
            shapes = [[size + rng.randrange(3) * grows for size in box] for grows in rng.choices([0, 1], k=2)]
            (dst, want, dst_cut), (src, source, src_cut) = (operand(shape, box) for shape in shapes)
            settle(sim)
            if want.dtype != source.dtype and dst.device != src.device:
                src, source = src.to(dst.dtype), source.astype(want.dtype)
            dst[dst_cut].copy_(src[src_cut], non_blocking=rng.random() < 0.5)
            want[dst_cut] = source[src_cut]
            settle(sim)
            assert (values(dst) == want).all()
        assert set(kinds(sim)) <= {"hidden-sync"}


@pytest.mark.parametrize(
    ("dst_shape", "src_shape", "view", "expected"),
    [
        ((20, 40), (20, 40), lambda x: x, ["Memcpy DtoD (Device -> Device)"]),
        ((6, 20, 40), (2, 3, 20, 40), lambda x: x.reshape(6, 20, 40), ["Memcpy DtoD (Device -> Device)"]),
        ((16, 32), (3, 16, 32), lambda x: x[1], ["Memcpy DtoD (Device -> Device)"]),
        ((20, 40), (3, 20, 40), lambda x: x[1], [FROM_NZ, FROM_NZ, "aclnnInplaceCopy", TO_NZ]),
        ((17, 5), (20, 40), lambda x: x[3:, 30:35], ["Copy (slice: Slice)"]),
        (
            (40, 20),
            (20, 40),
            lambda x: x.T,
            [FROM_NZ, FROM_NZ, "aclnnInplaceCopy (permute: Transpose)", TO_NZ],
        ),
    ],
)
def test_steps_within_one_format(dst_shape, src_shape, view, expected):
    with npusim.Simulation() as sim:
        dst = in_format(np.zeros(dst_shape, np.float32), F.FRACTAL_NZ)
        src = in_format(counting(*src_shape), F.FRACTAL_NZ)
        with steps_of(sim) as steps:
            dst.copy_(view(src))
        assert steps == expected
        assert (values(dst) == view(counting(*src_shape))).all()


def test_a_clone_keeps_the_format_of_a_whole_tensor_or_of_whole_channel_blocks():
    want = counting(2, 48, 3, 4)
    with npusim.Simulation():
        blocked = in_format(want, F.NC1HWC0)
        for channels, format in (
            (slice(None), F.NC1HWC0),
            (slice(16, 32), F.NC1HWC0),
            (slice(8, 24), F.NCHW),
        ):
            clone = blocked[:, channels].clone()
            assert npusim.get_npu_format(clone) == format
            assert (values(clone) == want[:, channels]).all()


def test_transfers_stay_asynchronous_unless_they_cast():
    with npusim.Simulation() as sim:
        blocked, host = in_format(counting(3, 5), F.FRACTAL_NZ), placed(counting(3, 5), "pinned")
        with steps_of(sim) as steps:
            blocked.copy_(host, non_blocking=True)
            host.copy_(blocked, non_blocking=True)
        assert steps == ["Memcpy HtoD (Pinned -> Device)", TO_NZ, FROM_NZ, "Memcpy DtoH (Device -> Pinned)"]
        half = host.half().pin_memory()
        with steps_of(sim) as steps:
            blocked.copy_(half, non_blocking=True)
        assert steps == ["cast on host", "Memcpy HtoD (Pageable -> Device)", "sync", TO_NZ]
        assert kinds(sim) == ["hidden-sync"]


def test_disjoint_writes_race_because_each_converts_the_whole_storage():
    for format, found in ((F.ND, set()), (F.FRACTAL_NZ, {"stream-race"})):
        with npusim.Simulation(on_finding="collect") as sim:
            x, row = in_format(counting(2, 5), format), placed(counting(5), "npu")
            npusim.synchronize()
            for index in range(2):
                with npusim.stream(npusim.Stream()):
                    x[index].copy_(row)
            assert set(kinds(sim)) == found


def test_a_view_of_another_rank_is_of_a_copy():
    warning.warn_once.cache_clear()
    with npusim.Simulation():
        blocked = in_format(counting(2, 3, 4, 5), F.NC1HWC0)
        assert blocked.view(6, 20).storage is blocked.storage
        with pytest.warns(UserWarning, match="views a copy"):
            wider = blocked.view(1, 2, 3, 4, 5)
        assert wider.storage is not blocked.storage and (values(wider) == counting(1, 2, 3, 4, 5)).all()
        with pytest.raises(RuntimeError, match="in place"):
            copying.storage_for_view(blocked, wider.shape, in_place=True)


def test_empty_tensors_and_simulations_without_data():
    for data, shape in itertools.product((True, False), ((0, 5), (20, 40))):
        with npusim.Simulation(data=data) as sim:
            blocked = copying.empty_with_format(sim.runtime, shape, npusim.float16, 0, F.FRACTAL_NZ)
            assert blocked.storage.nbytes == (3 * 2 * 256 * 2 if shape[0] else 0)
            assert copying.format_cast(blocked, F.ND).storage.nbytes == blocked.layout.nbytes
