"""Pipelines that the fit has not seen, each timed on the device and predicted by simulating the same code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import npusim
from npurt import Profile
from npusim.calibrate.bench import MIB, Bench, Work, typical

_BATCHES, _BATCH_BYTES = 8, 24 * MIB
_MODEL_BYTES = 192 * MIB


def _model(bench: Bench) -> Callable[[Any], None]:
    """Kernels that take about as long as a batch's upload, on a device of today's proportions."""
    weights = bench.on_device(_MODEL_BYTES)

    def step(batch: Any) -> None:
        batch.mul_(2)
        for _ in range(3):
            weights.mul_(2)

    return step


def serial(bench: Bench) -> Work:
    host, device, step = bench.on_host(_BATCH_BYTES), bench.on_device(_BATCH_BYTES), _model(bench)

    def run() -> None:
        for _ in range(_BATCHES):
            device.copy_(host)
            step(device)
            host.copy_(device)

    return run


def double_buffered(bench: Bench) -> Work:
    module, host, step = bench.module, bench.on_host(_BATCH_BYTES), _model(bench)
    main, loader = module.current_stream(), module.Stream()
    slots = [(bench.on_device(_BATCH_BYTES), module.Event(), module.Event()) for _ in range(2)]

    def run() -> None:
        for batch in range(_BATCHES):
            buffer, loaded, used = slots[batch % 2]
            loader.wait_event(used)
            with module.stream(loader):
                buffer.copy_(host, non_blocking=True)
            loaded.record(loader)
            main.wait_event(loaded)
            step(buffer)
            used.record(main)

    return run


def bidirectional(bench: Bench) -> Work:
    module = bench.module
    inward = module.Stream(), bench.on_device(_BATCH_BYTES), bench.on_host(_BATCH_BYTES)
    outward = module.Stream(), bench.on_host(_BATCH_BYTES), bench.on_device(_BATCH_BYTES)

    def run() -> None:
        for stream, dst, src in (inward, outward) * _BATCHES:
            with module.stream(stream):
                dst.copy_(src, non_blocking=True)

    return run


def many_small_copies(bench: Bench) -> Work:
    pairs = [(bench.on_device(size), bench.on_host(size)) for size in (512, 2048, 16_384, 65_536)]

    def run() -> None:
        for device, host in pairs * 64:
            device.copy_(host, non_blocking=True)
            host.copy_(device, non_blocking=True)

    return run


PIPELINES = {
    "serial": serial,
    "double-buffered": double_buffered,
    "bidirectional": bidirectional,
    "many small copies": many_small_copies,
}


def time_pipelines(bench: Bench) -> dict[str, float]:
    """Nanoseconds from each one's first call until the device has finished."""
    return {name: _time(bench, prepare(bench)) for name, prepare in PIPELINES.items()}


def predict_pipelines(profile: Profile) -> dict[str, float]:
    """The native API stands in for PyTorch, whose device is taken by the real one."""
    with npusim.Simulation(profile, devices=1, schedule="timed", data=False):
        return time_pipelines(Bench(npusim, npusim, "npu"))


def _time(bench: Bench, run: Work) -> float:
    return typical(bench.host_timer(lambda: (run(), bench.module.synchronize())))
