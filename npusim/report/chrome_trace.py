"""A Chrome trace in the conventions of PyTorch's profiler, for Perfetto and HolisticTraceAnalysis.

The latter matches names literally, so calls have CUDA's names under every profile. It also takes zero for
"none", so streams are numbered from 1. A process's simulations follow one another in time. Each child
process starts at time 0, on rows of its own.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple, TypeAlias

from npurt import COMPUTE, NO_ENGINE, RECORD, HostStep, Item, Site, Stream, Task, sites
from npusim._support.files import replacing
from npusim.report.finished import Run, TracePart, is_simulation, process_of, totals
from npusim.report.observed import Observed
from npusim.report.thread_rows import thread_labels
from npusim.report.wording import queue_labels, stream_label

Event: TypeAlias = dict[str, Any]
HOST_PROCESS = 1000
# The numbers of a child's host and devices are its parent's, plus a multiple of this.
_CHILD_STEP = 10_000
# HolisticTraceAnalysis keeps event numbers in the narrowest type that holds the correlations. With small
# correlations they overflow it, which pandas 3 refuses.
_CORRELATION_BASE = 1_000_000


class Track(NamedTuple):
    """A row of the trace. A device is shown as the process of its index, and its streams as threads."""

    process: int
    thread: int


def write_trace(path: str | os.PathLike[str], runs: Sequence[Run]) -> None:
    runs = list(filter(is_simulation, runs))
    devices = {index: device for run in runs for index, device in _devices(run).items()}
    header = {
        "schemaVersion": 1,
        "distributedInfo": {"rank": 0},
        "displayTimeUnit": "ms",
        "deviceProperties": [
            {"id": index, "name": name, "totalGlobalMem": memory}
            for index, (name, memory) in sorted(devices.items())
        ],
    }
    events = _Exporter().events(runs)
    with replacing(path) as file:
        file.write(f'{json.dumps(header)[:-1]}, "traceEvents": [\n'.encode())
        separator = ""
        while batch := list(islice(events, 1000)):
            file.write((separator + json.dumps(batch)[1:-1]).encode())
            separator = ",\n"
        file.write(b"\n]}\n")


def trace_part(run: Observed) -> TracePart:
    return _Exporter().part(run)


def _devices(run: Run) -> dict[int, tuple[str, int]]:
    if isinstance(run, Observed):
        device = run.runtime.profile.device
        return dict.fromkeys(run.runtime.devices, (device.name, device.memory))
    assert run.trace is not None
    return run.trace.devices


class _Exporter:
    def __init__(self) -> None:
        self._tracks: dict[tuple[int, str], Track] = {}
        self._track(HOST_PROCESS, "host")
        self._thread_labels: dict[int, str] = {}
        self._places: dict[tuple[int, int], str] = {}
        self._arrow_ids = count(1)
        # What the simulations before the present one have used up, of time and of correlations.
        self._origin = 0
        self._ids_used = _CORRELATION_BASE
        self._streams: dict[Stream, Track] = {}

    def part(self, run: Observed) -> TracePart:
        events = list(self._simulation(run))
        tracks = {track.thread: key for key, track in self._tracks.items()}
        return TracePart(events, tracks, _devices(run), self._origin, self._ids_used - _CORRELATION_BASE)

    def events(self, runs: Sequence[Run]) -> Iterator[Event]:
        """This process's simulations must come first, and each child's must be together."""
        processes = [""]
        for number, run in enumerate(runs, 1):
            if process_of(run) != processes[-1]:
                processes.append(process_of(run))
                self._origin = 0
            offset = (len(processes) - 1) * _CHILD_STEP
            if len(runs) > 1:
                track = self._track(offset + HOST_PROCESS, "simulations")
                yield self._slice("user_annotation", f"simulation {number}", track, 0, totals(run).now, {})
            if isinstance(run, Observed):
                yield from self._simulation(run)
            else:
                assert run.trace is not None
                yield from self._renumbered(run.trace, offset)
        for process in {process for process, _ in self._tracks}:
            child, index = divmod(process, _CHILD_STEP)
            name = "host" if index == HOST_PROCESS else f"device {index}"
            if child:
                name += f" of {processes[child]}"
            order = child * _CHILD_STEP - 1 if index == HOST_PROCESS else process
            yield from _naming("process", Track(process, 0), name, order)
        for (_, name), track in self._tracks.items():
            yield from _naming("thread", track, name, track.thread)

    def _renumbered(self, part: TracePart, offset: int) -> Iterator[Event]:
        """A finished simulation's events, moved past the time and the numbers that are used up."""
        threads = {
            thread: self._track(offset + process, name).thread
            for thread, (process, name) in part.tracks.items()
        }
        arrows: defaultdict[int, int] = defaultdict(self._arrow_ids.__next__)
        for old in part.events:
            ns = round(old["ts"] * 1000)
            if old.get("cat") == "cuda_sync":
                ns -= (self._origin + ns) % 1000  # See `_sync`.
            event = old | {"pid": offset + old["pid"], "tid": threads.get(old["tid"], 0), "ts": self._us(ns)}
            if "id" in old:
                event["id"] = arrows[old["id"]]
            if "args" in old:
                args = event["args"] = dict(old["args"])
                for key in args.keys() & {"External id", "correlation", "wait_on_cuda_event_record_corr_id"}:
                    args[key] += self._ids_used - _CORRELATION_BASE
                for key in args.keys() & {"stream", "wait_on_stream"}:
                    args[key] = threads.get(args[key], args[key])
            yield event
        self._origin += part.ns
        self._ids_used += part.correlations

    def _simulation(self, run: Observed) -> Iterator[Event]:
        runtime = run.runtime
        with run.up_to_date():
            items = list(runtime.trace.items())
            samples = list(runtime.trace.memory)
            used = run.streams()
            now = runtime.host.now
            last_id = runtime.executor.last_id
        self._streams = {stream: self._track(stream.device.index, stream_label(stream)) for stream in used}
        queues = {queue: self._track(HOST_PROCESS, label) for queue, label in queue_labels(used).items()}
        tasks = sorted((item for item in items if isinstance(item, Task)), key=lambda task: task.id)
        steps = [item for item in items if isinstance(item, HostStep)]
        self._thread_labels = thread_labels(items)
        for task in tasks:
            yield from self._task(task)
            if (queue := task.stream.queue) in queues:
                start = task.submitted - queue.submit_ns
                yield self._slice("task_queue", task.op.name, queues[queue], start, task.submitted, {})
        yield from self._wait_arrows(tasks)
        for number, step in enumerate(steps, last_id + 1):
            if step.kind in ("wait", "work"):
                yield from self._blocking_step(step, self._ids_used + number)
        yield from self._ranges([step for step in steps if step.kind in ("range", "await")])
        for time, device, allocated, reserved in samples:
            levels = {"allocated": allocated, "reserved": reserved}
            yield {"ph": "C", "name": "memory", "pid": device, "tid": 0, "ts": self._us(time), "args": levels}
        self._origin += max([now, *(task.end for task in tasks)])
        self._ids_used += last_id + len(steps)

    def _task(self, task: Task) -> Iterator[Event]:
        op = task.op
        track = self._streams[task.stream]
        correlation = self._ids_used + task.id
        called = task.issued - task.stream.queue.host_ns
        is_copy = op.engine != COMPUTE or op.is_memcpy
        if op.engine == NO_ENGINE:
            call = "cudaStreamWaitEvent" if task.awaited else "cudaEventRecord"
        else:
            call = "cudaMemcpyAsync" if is_copy else "cudaLaunchKernel"
        yield from self._call(op.name, call, self._host(task), task.site, called, task.issued, correlation)
        if task.awaited is not None:
            yield self._sync("Stream Wait Event", track, track.thread, task.issued, correlation, task.awaited)
        if op.engine == NO_ENGINE:
            return
        args: Event = {
            "External id": correlation,
            "correlation": correlation,
            "device": track.process,
            "stream": track.thread,
            "task": task.id,
            "bytes": op.nbytes,
            "source": self._place(task.site),
        }
        if is_copy:
            args["memory bandwidth (GB/s)"] = op.nbytes / max(task.end - task.start, 1)
        category = "gpu_memcpy" if is_copy else "kernel"
        yield self._slice(category, op.name, track, task.start, task.end, args)
        yield from self._arrow("ac2g", self._host(task), called, track, task.start)

    def _wait_arrows(self, tasks: Sequence[Task]) -> Iterator[Event]:
        """Records and waits have no slices, so an arrow joins the work on either side of them."""
        newest: dict[Stream, Task] = {}  # each stream's last task with a slice
        before: dict[Task, Task] = {}  # for any task, the last with a slice on its stream, itself included
        awaited: dict[Stream, set[Task]] = {}  # where the arrows to each stream's next slice start
        for task in tasks:
            stream = task.stream
            if task.op.engine != NO_ENGINE:
                for source in sorted(awaited.pop(stream, ()), key=lambda source: source.id):
                    source_track = self._streams[source.stream]
                    yield from self._arrow(
                        "wait", source_track, source.start, self._streams[stream], task.start
                    )
                newest[stream] = task
            elif task.awaited in before and task.awaited.stream is not stream:
                awaited.setdefault(stream, set()).add(before[task.awaited])
            if stream in newest:
                before[task] = newest[stream]

    def _blocking_step(self, step: HostStep, correlation: int) -> Iterator[Event]:
        site = step.shown_site
        if step.kind == "work":
            args = {"External id": correlation, "source": self._place(site), "bytes": step.nbytes}
            yield self._slice("cpu_op", step.name, self._host(step), step.start, step.end, args)
            return
        task = step.awaited
        on_event = task is not None and task.op is RECORD
        call = "cudaEventSynchronize" if on_event else "cudaStreamSynchronize"
        yield from self._call(step.name, call, self._host(step), site, step.start, step.end, correlation)
        if task is not None:
            track = self._streams[task.stream]
            if on_event:
                yield self._sync("Event Sync", track, -1, step.end, correlation, task)
            else:
                yield self._sync("Stream Sync", track, track.thread, step.end, correlation, None)

    def _ranges(self, steps: list[HostStep]) -> Iterator[Event]:
        """Slices on a track must nest. Those that would not, and all awaits, get tracks of their own."""
        open_ends: dict[tuple[str, int], list[int]] = {}
        for step in sorted(steps, key=lambda step: (step.start, -step.end)):
            # Only the first thread's ranges go round its calls.
            for row in count(1 if step.thread and step.kind == "range" else 0):
                ends = open_ends.setdefault((step.kind, row), [])
                while ends and ends[-1] <= step.start:
                    ends.pop()
                if not ends or step.end <= ends[-1]:
                    break
            ends.append(step.end)
            if step.kind == "await":
                label = f"awaiting {row + 1}"
            elif row:
                label = f"ranges {row + 1}"
            else:
                label = "host"
            track = self._track(HOST_PROCESS, label)
            args = {"source": self._place(step.site)}
            yield self._slice("user_annotation", step.name, track, step.start, step.end, args)

    def _call(
        self, name: str, call: str, host: Track, site: Site | None, start: int, end: int, correlation: int
    ) -> Iterator[Event]:
        """An operator, and within it the runtime's call."""
        external = {"External id": correlation}
        yield self._slice("cpu_op", name, host, start, end, {**external, "source": self._place(site)})
        yield self._slice("cuda_runtime", call, host, start, end, {**external, "correlation": correlation})

    def _sync(
        self, name: str, track: Track, stream: int, time: int, correlation: int, record: Task | None
    ) -> Event:
        """A marker of a synchronisation. It has no length, or HolisticTraceAnalysis would count it as work.

        That tool rounds starts up and ends down, so the marker is put at a whole microsecond.
        """
        args = {
            "External id": correlation,
            "correlation": correlation,
            "device": track.process,
            "stream": stream,
        }
        if record is not None:
            args["wait_on_stream"] = self._streams[record.stream].thread
            args["wait_on_cuda_event_record_corr_id"] = self._ids_used + record.id
        time -= (self._origin + time) % 1000
        return self._slice("cuda_sync", name, track, time, time, args)

    def _slice(self, category: str, name: str, track: Track, start: int, end: int, args: Event) -> Event:
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": track.process,
            "tid": track.thread,
            "ts": self._us(start),
            "dur": (end - start) / 1000,
            "args": args,
        }

    def _arrow(self, name: str, source: Track, start: int, target: Track, end: int) -> Iterator[Event]:
        shared = {"cat": name, "name": name, "id": next(self._arrow_ids)}
        yield {"ph": "s", **shared, "pid": source.process, "tid": source.thread, "ts": self._us(start)}
        yield {
            "ph": "f",
            "bp": "e",
            **shared,
            "pid": target.process,
            "tid": target.thread,
            "ts": self._us(end),
        }

    def _host(self, item: Item) -> Track:
        return self._track(HOST_PROCESS, self._thread_labels[item.thread])

    def _track(self, process: int, name: str) -> Track:
        return self._tracks.setdefault((process, name), Track(process, len(self._tracks) + 1))

    def _place(self, site: Site | None) -> str:
        if site is None:
            return ""
        key = site.key
        if key not in self._places:
            self._places[key] = str(sites.place(site))
        return self._places[key]

    def _us(self, ns: int) -> float:
        return (self._origin + ns) / 1000


def _naming(what: str, track: Track, name: str, order: int) -> Iterator[Event]:
    where = {"ph": "M", "pid": track.process, "tid": track.thread, "ts": 0}
    yield {**where, "name": f"{what}_name", "args": {"name": name}}
    yield {**where, "name": f"{what}_sort_index", "args": {"sort_index": order}}
