"""Overlaps, undefined casts, warnings, and the rules of `to`."""

import warnings

import numpy as np
import pytest
import torch

import npusim
from npusim._support import warning
from npusim._tensors import copying
from tests.copying.support import ASCEND, CUDA, PROFILES, SCHEDULES, counting, kinds, placed, steps_of, values

PLACES = ["pageable", "pinned", "npu"]


@pytest.mark.parametrize("where", PLACES)
def test_an_overlap_that_pytorch_lets_through_is_reported_and_gives_its_wrong_values(where):
    theirs = torch.from_numpy(counting(3, 4))
    theirs[1:, :3].copy_(theirs[:2, :3])
    with npusim.Simulation(on_finding="collect") as sim:
        x = placed(counting(3, 4), where)
        x[1:, :3].copy_(x[:2, :3])
        assert kinds(sim) == ["overlap"]
        assert sim.findings[0].sites[0].file == __file__
        assert x.tolist() == theirs.tolist()


def test_a_tall_overlap_is_copied_in_batches_that_cover_every_row():
    with npusim.Simulation(on_finding="ignore"):
        x = placed(counting(50_001, 3), "npu")
        x[:-1, :2].copy_(x[1:, :2])  # Towards lower addresses, which order of address gets right.
        assert (values(x[:-1, :2]) == counting(50_001, 3)[1:, :2]).all()


@pytest.mark.parametrize("where", PLACES)
def test_a_raised_overlap_writes_nothing(where):
    with npusim.Simulation():
        x = placed(counting(3, 4), where)
        with pytest.raises(npusim.RaceError, match="overlap"):
            x[1:, :3].copy_(x[:2, :3])
        assert (values(x) == counting(3, 4)).all()


@pytest.mark.parametrize("where", PLACES)
def test_views_that_interleave_or_coincide_do_not_overlap(where):
    with npusim.Simulation(profile=CUDA) as sim:
        x = placed(counting(2, 4), where)
        x[:, 0::2].copy_(x[:, 1::2])
        x[None, :, :3].copy_(x[:, :3])
        x.view(npusim.int32).copy_(x)
        assert x.view(npusim.int32).tolist() == [[1, 1, 3, 3], [5, 5, 7, 7]]
        z = placed(np.array([1 + 2j], np.complex64), where)
        assert z.copy_(z.conj()).tolist() == [1 - 2j]
        assert kinds(sim) == []


def test_overlap_is_seen_through_two_wrappers_of_one_array():
    array = counting(8)
    with npusim.Simulation(on_finding="collect") as sim:
        npusim.from_numpy(array[:4]).copy_(npusim.from_numpy(array[4:]))
        assert kinds(sim) == []
        npusim.from_numpy(array[1:]).copy_(npusim.from_numpy(array[:-1]))
        assert kinds(sim) == ["overlap"]


@pytest.mark.parametrize("src_place", PLACES)
@pytest.mark.parametrize("dst_place", PLACES)
def test_a_destination_that_overlaps_itself(dst_place, src_place):
    with npusim.Simulation(on_finding="collect") as sim:
        x, src = placed(counting(12), dst_place), placed(counting(3, 2), src_place)
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            x[:2].expand(3, 2).copy_(src)
        x.as_strided((3, 2), (2, 3)).copy_(src)  # Interleaved, yet distinct.
        assert kinds(sim) == []
        x.as_strided((3, 2), (1, 1)).copy_(src)
        assert kinds(sim) == ["overlap"]


def test_ascend_refuses_only_contiguous_overlaps():
    for profile in PROFILES:
        with npusim.Simulation(profile=profile, on_finding="collect") as sim:
            x = placed(counting(4, 4), "npu")
            with pytest.raises(RuntimeError, match="some elements of the input tensor"):
                x[1:].copy_(x[:3])
            if profile == CUDA:
                with pytest.raises(RuntimeError, match="some elements of the input tensor"):
                    x.copy_(x.T)
            else:
                x.copy_(x.T)
            assert kinds(sim) == ["overlap"] * (profile == ASCEND)


@pytest.mark.parametrize("where", PLACES)
def test_the_copy_that_ignores_overlaps(where):
    with npusim.Simulation() as sim:
        x = placed(np.zeros(2, np.float32), where)
        copying.copy_ignoring_overlaps(x.expand(3, 2), placed(counting(3, 2), where))
        assert x.tolist() == [4, 5] and kinds(sim) == []
        with pytest.raises(RuntimeError, match="one dtype on one device"):
            copying.copy_ignoring_overlaps(x, x.half())


@pytest.mark.parametrize("profile", PROFILES)
def test_early_exits_take_no_step(profile):
    with npusim.Simulation(profile=profile) as sim:
        x = placed(counting(4), "npu")
        with steps_of(sim) as steps:
            x.copy_(x)
            x[1:].copy_(x[1:])
            x.expand(2, 4).copy_(x.expand(2, 4))
            x[:0].copy_(npusim.empty(0))
            npusim.empty(0, 4).copy_(x)
        assert steps == []


def test_only_cuda_compares_shapes_for_an_empty_destination():
    with npusim.Simulation(profile=ASCEND):
        assert npusim.empty(0, device="npu").copy_(npusim.ones(3)).shape == (0,)
    with npusim.Simulation(profile=CUDA), pytest.raises(RuntimeError, match="must match the size"):
        npusim.empty(0, device="npu").copy_(npusim.ones(3))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_undefined_cast_on_the_device_is_advice_at_its_own_line(schedule):
    readings = np.array([1.5, np.nan, 3e10, -3e10], np.float32)
    with npusim.Simulation(schedule=schedule) as sim:
        x = placed(readings, "npu")
        x[:1].to(npusim.int32)
        placed(readings, "pinned").to("npu", npusim.int32)  # Blocking, so the host casts.
        assert kinds(sim) == []
        bins = x.to(npusim.int32)
        uploaded = placed(readings, "pinned").to("npu", npusim.int32, non_blocking=True)
        assert bins.tolist() == uploaded.tolist() == [1, 0, 2**31 - 1, -(2**31)]
        assert [(finding.kind, finding.sites[0].source.split()[0]) for finding in sim.findings] == [
            ("undefined-cast", "bins"),
            ("undefined-cast", "uploaded"),
        ]


def test_complex_to_real_warns_once_at_the_users_line():
    warning.warn_once.cache_clear()
    with npusim.Simulation(), pytest.warns(UserWarning, match="discards the imaginary part") as caught:
        z = placed(np.full((7, 1, 3), 1 + 2j, np.complex64), "npu")
        assert (values(z.float()) == 1).all() and (values(z.half()) == 1).all()
    assert [each.filename for each in caught] == [__file__]


def test_ascend_gives_float32_for_a_bare_request_for_float64():
    warning.warn_once.cache_clear()
    with npusim.Simulation(profile=ASCEND):
        x = placed(counting(2, dtype=np.float16), "npu")
        with pytest.warns(UserWarning, match="float32"):
            assert x.double().dtype is x.to(npusim.float64).dtype is npusim.float32
        assert x.to("npu", npusim.float64).double().dtype is x.cpu().double().dtype is npusim.float64
        assert placed(np.array([0.1]), "npu").tolist() == [0.1]
    with npusim.Simulation(profile=CUDA), warnings.catch_warnings(action="error"):
        assert placed(counting(2), "npu").double().dtype is npusim.float64


def test_ascend_refuses_channels_last_in_to():
    with npusim.Simulation(profile=ASCEND):
        host = npusim.empty(2, 3, 4, 5).to(memory_format=npusim.channels_last)
        assert host.npu().stride() == (60, 1, 15, 3)
        assert host.to("npu", memory_format=npusim.contiguous_format).is_contiguous()
        with pytest.raises(RuntimeError, match="Only preserve_format or contiguous_format"):
            host.to("npu", memory_format=npusim.channels_last)


@pytest.mark.parametrize("where", ["pageable", "npu"])
def test_a_clone_can_keep_gaps_and_offset(where):
    with npusim.Simulation():
        view = placed(counting(4, 6), where)[1:, 1::2]
        clone = copying.clone_preserving_strides(view)
        assert clone.storage is not view.storage and (clone.layout, clone.offset) == (view.layout, 7)
        assert (
            values(npusim.empty(3, 3).copy_(view)) == copying.convert(clone, -1, view.dtype).array()
        ).all()
        assert copying.clone_preserving_strides(view[0].expand(2, 3)).layout.contiguous


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_broadcasting_a_slice_over_its_own_tensor_is_no_overlap(device):
    with npusim.Simulation(on_finding="collect") as sim:
        x = npusim.arange(12, device=device).view(3, 4)
        x[:] = x[1]
        x[:, :2] = x[:, 1:2]
        assert (x.tolist(), sim.findings) == ([[5, 5, 6, 7]] * 3, [])
        x[:, :3] = x[0, 1:]
        assert [finding.kind for finding in sim.findings] == ["overlap"]
