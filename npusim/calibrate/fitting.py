"""Measures each figure of a profile's [timing] table, with probes that isolate it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from typing import Any, TypeAlias

import numpy as np

from npurt import Profile
from npusim.calibrate.bench import MIB, Bench, Work, difference, per_call, rate

# By their keys in [timing], in nanoseconds and amounts a second.
Figures: TypeAlias = dict[str, int]

_SMALL, _LARGE = 4096, 64 * MIB
_TRANSFER_SIZES = (_SMALL, MIB // 4, 4 * MIB, _LARGE)
# Nothing in between, where a device's cache would pass for its memory.
_KERNEL_SIZES = (_SMALL, 256 * MIB)
_PAGEABLE_SIZES = (4 * MIB, 32 * MIB)
_MATRIX_SIDE = 4096
# Well below the depth of any stream, so that the host is never held back.
_HOST_CALLS = 100
# Between two joins of the streams. At a join, the direction that finished first stands idle.
_COPIES_EACH_WAY = 4
# Two directions that slow each other by less than this share are taken not to.
_CONTENTION = 0.02


def measure(bench: Bench, base: Profile) -> Figures:
    """`base` has the platform's rules, which say how the host's costs add up."""
    figures = _transfers(bench) | _kernels(bench)
    figures |= _pageable(bench) | _both_ways(bench, figures) | _host(bench, base, figures)
    if bench.module.device_count() > 1:
        figures |= _peer(bench)
    return figures


def _copy(dst: Any, src: Any, nbytes: int, non_blocking: bool = True) -> Work:
    return partial(dst[: nbytes // 4].copy_, src[: nbytes // 4], non_blocking=non_blocking)


def _on_device(bench: Bench, call: Callable[[int], Work], sizes: tuple[int, ...]) -> dict[int, float]:
    return {size: per_call(bench.device_timer, call(size), count=16 if size < MIB else 2) for size in sizes}


def _line(times: Mapping[int, float], name: str) -> tuple[int, int]:
    """The latency and the rate that fit times by amount. Each relative error counts alike."""
    amounts, ns = np.array(list(times), float), np.array(list(times.values()))
    slope, latency = np.polyfit(amounts, ns, 1, w=1 / np.maximum(ns, 1))
    return max(round(latency), 0), rate(1, slope, name)


def _latency_and_bandwidth(bench: Bench, engine: str, dst: Any, src: Any) -> Figures:
    times = _on_device(bench, partial(_copy, dst, src), _TRANSFER_SIZES)
    latency, bandwidth = _line(times, f"{engine}_bandwidth")
    return {f"{engine}_latency": latency, f"{engine}_bandwidth": bandwidth}


def _transfers(bench: Bench) -> Figures:
    device, host = bench.on_device(_LARGE), bench.on_host(_LARGE)
    uploads = _latency_and_bandwidth(bench, "upload", device, host)
    return uploads | _latency_and_bandwidth(bench, "download", host, device)


def _peer(bench: Bench) -> Figures:
    other = bench.on_device(_LARGE, f"{bench.device}:1")
    return _latency_and_bandwidth(bench, "peer", other, bench.on_device(_LARGE))


def _kernels(bench: Bench) -> Figures:
    passes = _on_device(bench, lambda size: partial(bench.on_device(size).add_, 1), _KERNEL_SIZES)
    latency, bandwidth = _line({2 * size: ns for size, ns in passes.items()}, "device_bandwidth")
    # Not zeros: a device multiplies those faster, since they take less power.
    matrix = bench.library.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=bench.library.float16, device=bench.device)
    arithmetic_ns = per_call(bench.device_timer, lambda: matrix @ matrix, count=1) - latency
    compute_rate = rate(2 * _MATRIX_SIDE**3, arithmetic_ns, "compute_rate")
    return {"kernel_latency": latency, "device_bandwidth": bandwidth, "compute_rate": compute_rate}


def _pageable(bench: Bench) -> Figures:
    """These copies block, so they are timed on the host. A strided source adds the host's packing."""
    small, large = _PAGEABLE_SIZES
    device, host = bench.on_device(large), bench.on_host(2 * large, pinned=False)

    def extra_ns(dst: Any, src: Any) -> float:
        copies = (_copy(dst, src, size, non_blocking=False) for size in (large, small))
        return difference(*map(bench.host_timer, copies))

    upload_ns = extra_ns(device, host)
    times = {
        "pageable_upload_bandwidth": upload_ns,
        "pageable_download_bandwidth": extra_ns(host, device),
        "host_bandwidth": extra_ns(device, host[::2]) - upload_ns,
    }
    return {name: rate(large - small, ns, name) for name, ns in times.items()}


def _both_ways(bench: Bench, figures: Figures) -> Figures:
    """Sizes are in the ratio of the two bandwidths, so that both directions are busy all the time."""
    alone = figures["upload_bandwidth"], figures["download_bandwidth"]
    up, down = (_LARGE * bandwidth // max(alone) // 4 * 4 for bandwidth in alone)
    upload = _copy(bench.on_device(up), bench.on_host(up), up)
    download = _copy(bench.on_host(down), bench.on_device(down), down)
    module = bench.module
    main, side = module.current_stream(), module.Stream()

    def both() -> None:
        side.wait_stream(main)
        for _ in range(_COPIES_EACH_WAY):
            upload()
            with module.stream(side):
                download()
        main.wait_stream(side)

    ns = per_call(bench.device_timer, both, count=1) / _COPIES_EACH_WAY
    unhindered = max(figures["upload_latency"], figures["download_latency"]) + _LARGE * 1e9 / max(alone)
    if ns <= unhindered * (1 + _CONTENTION):
        return {"duplex_bandwidth": 0}
    return {"duplex_bandwidth": max(rate(up + down, ns, "duplex_bandwidth"), *alone)}


def _host(bench: Bench, base: Profile, figures: Figures) -> Figures:
    """The host's costs: the mean of what small uploads and small downloads show."""
    device, host = bench.on_device(_SMALL), bench.on_host(_SMALL)
    up, down = (
        _host_costs(
            bench, base, launch, figures[f"{way}_latency"] + _SMALL * 1e9 / figures[f"{way}_bandwidth"]
        )
        for way, launch in (
            ("upload", _copy(device, host, _SMALL)),
            ("download", _copy(host, device, _SMALL)),
        )
    )
    return {name: max(round((up[name] + down[name]) / 2), 0) for name in up}


def _host_costs(bench: Bench, base: Profile, launch: Work, transfer_ns: float) -> dict[str, float]:
    stream, passed = bench.module.current_stream(), bench.module.Event()
    passed.record(stream)
    passed.synchronize()

    def each(*calls: Work) -> float:
        return per_call(bench.host_timer, *calls, count=_HOST_CALLS)

    query, period = each(passed.query), each(launch)
    # Issue, submission and synchronise, one after another.
    round_trip = each(launch, stream.synchronize) - transfer_ns
    if base.runtime.task_queue == "off":
        # The caller submits too, and only the sum of the two costs can be seen, or matters.
        submit: float = min(base.timing.submit, period)
        issue = period - submit
    else:
        # Launches go at the pace of the slower of the host and the queue's worker. Queries between them
        # cost only the host, and enough of those make it the slower.
        queries = min(ceil(period / max(query, 1)), 100)
        issue = each(launch, *[passed.query] * queries) - queries * query
        submit = min(round_trip - issue - each(stream.synchronize), period)
    return {"issue": issue, "submit": submit, "sync": round_trip - issue - max(submit, 0), "query": query}
