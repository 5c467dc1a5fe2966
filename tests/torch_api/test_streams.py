import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npusim
from tests.torch_api.support import finds, only_cuda


def test_a_stream_is_one_thing_under_every_name(spelling, api):
    side = torch.Stream(device=f"{spelling}:1")
    assert isinstance(side, api.Stream) and isinstance(api.Event(), torch.Event)
    with side:
        assert api.current_stream() == torch.accelerator.current_stream() == side != api.default_stream()
        assert side.device == torch.empty(1, device=spelling).device == torch.device(spelling, 1)
    assert api.current_device() == 0 and api.current_stream(1) == api.default_stream(1)
    again = torch.Stream(stream_id=side.stream_id, device_index=1, device_type=side.device_type)
    assert len({side, again, api.ExternalStream(side.native_handle), api.Stream(1)}) == 2
    with api.stream(stream=None):
        assert torch.Stream(device="cpu").device.type == "cpu"


def test_the_generic_api_orders_work(spelling):
    side, done = torch.Stream(), torch.Event()
    torch.accelerator.set_stream(side)
    ones = torch.ones(4, device=spelling)
    done.record()
    torch.accelerator.set_stream(torch.Stream())
    with finds("stream-race"):
        ones.sum()
    done.wait()
    assert ones.sum().item() == 4


def test_sleep_delays_only_its_stream(spelling, api, sim):
    start, end, other = (api.Event(enable_timing=True) for _ in range(3))
    start.record()
    api._sleep(sim.profile.device.clock // 100)
    end.record()
    with api.stream(api.Stream()):
        torch.ones(4, device=spelling)
        other.record()
    other.synchronize()
    assert not end.query()
    end.synchronize()
    assert start.elapsed_time(end) == pytest.approx(10, abs=0.1)


@only_cuda
def test_nvtx_ranges_are_in_the_trace(spelling, api, sim):
    with api.nvtx.range("step {}", 1):
        assert api.nvtx.range_push("inner") == 1
        torch.ones(4, device=spelling).cpu()
        assert api.nvtx.range_pop() == 1
    assert api.nvtx.range_pop() < 0
    inner, outer = (step for step in sim.trace if getattr(step, "kind", None) == "range")
    assert (inner.name, outer.name) == ("inner", "step 1") and outer.start <= inner.start < inner.end


def test_each_thread_has_its_own_stream_and_device(spelling, api):
    results = {}

    def work(index):
        assert api.current_device() == 0 and api.current_stream() == api.default_stream()
        with api.device(index % 2), api.stream(api.Stream()):
            total = torch.zeros(16, device=spelling)
            for step in range(50):
                total += torch.full((16,), float(step)).pin_memory().to(spelling, non_blocking=True)
            results[index] = total.device.index, total.sum().item()

    with api.stream(api.Stream(1)):
        threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == {index: (index % 2, 16 * sum(range(50))) for index in range(4)}


def test_sync_debug_mode(spelling, api):
    values = torch.ones(4, device=spelling)
    api.set_sync_debug_mode("error")
    assert api.get_sync_debug_mode() == 2
    (values * 2).to("cpu", non_blocking=True)
    api.synchronize()
    for waits in (values.cpu, values.nonzero, values.sum().item, api.current_stream().synchronize):
        with pytest.raises(RuntimeError, match="called a synchronizing"):
            waits()
    api.set_sync_debug_mode(1)
    with pytest.warns(UserWarning, match="called a synchronizing") as caught:
        assert values.sum().item() == 4
    assert caught[0].filename == __file__
    api.set_sync_debug_mode("default")
    assert values.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="invalid value"):
        api.set_sync_debug_mode("loud")


@pytest.mark.parametrize("front_end", ["native", "torch"])
def test_one_device_context_can_be_entered_again_and_by_several_threads(spelling, api, front_end):
    context = {"native": npusim.device, "torch": api.device}[front_end](1)
    with context, context:
        assert api.current_device() == 1
    assert api.current_device() == 0

    def enter_from_device_1():
        api.set_device(1)
        with context:
            pass
        return api.current_device()

    with context, ThreadPoolExecutor(1) as pool:
        assert pool.submit(enter_from_device_1).result() == 1
    assert api.current_device() == 0


def test_a_device_context_with_a_negative_index_restores_nothing(spelling, api):
    with api.device(-1):
        api.set_device(1)
    assert api.current_device() == 1
