"""Copies between host and device.

Each has exactly one transfer, of contiguous bytes. Packing, broadcasting and casting are steps before or
after it: on the host, through a pageable temporary, or on the device, through a block of its allocator.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from npurt import DOWNLOAD, HOST, UPLOAD, Command, Op, here, wait_causes
from npusim._kernels import copy_kernel
from npusim._layout import like
from npusim._tensors.copying.plan import Detour, DeviceOperator, Elements, Loop, Move, Plan, issue
from npusim._tensors.storage import Place, Storage, View

if TYPE_CHECKING:
    from npurt import Runtime, Stream


class Row:
    """One row of the profile's decision table: the steps that a transfer takes.

    `legacy` is torch_npu's older path, which private formats take: it casts on the host.
    """

    def __init__(
        self, elements: Elements, target: Place, source: Place, non_blocking: bool, legacy: bool
    ) -> None:
        self.upload = source.device == HOST
        host, device = (source, target) if self.upload else (target, source)
        profile, rules = device.profile, device.profile.copy
        dst, src = elements.dst, elements.src
        host_layout, device_layout = (src, dst) if self.upload else (dst, src)
        self.elements = elements
        self.device = device.device
        self.non_blocking = non_blocking
        self.host_is_pinned = host.pinned
        self.wait_cause = wait_causes.NON_BLOCKING_COPY if non_blocking else wait_causes.BLOCKING_COPY
        self.synchronizes_first = not non_blocking and rules.synchronize_before_blocking

        direct = rules.direct_layouts == "dense" and elements.aligned and not elements.converts
        self.device_converts = (
            elements.converts
            and non_blocking
            and rules.non_blocking_cast == "device"
            and not legacy
            and not (elements.casts and {dst.dtype.name, src.dtype.name} & set(rules.host_cast_dtypes))
        )
        self.host_converts = elements.converts and not self.device_converts
        self.host_packs = not direct and not host_layout.contiguous
        self.has_host_step = self.host_converts or self.host_packs
        # Whether the transfer itself touches the program's pinned memory, and not a pageable temporary.
        self.pinned = host.pinned and not self.has_host_step
        self.staged = non_blocking and self.upload and not self.pinned and rules.pageable_upload == "stage"
        self.waits = not (non_blocking and (self.pinned or self.staged))

        nbytes = (host_layout if self.device_converts else device_layout).nbytes
        memory = "Pinned" if self.pinned else "Pageable"
        name = f"Memcpy HtoD ({memory} -> Device)" if self.upload else f"Memcpy DtoH (Device -> {memory})"
        engine = UPLOAD if self.upload else DOWNLOAD
        self.op = Op(
            name, engine, profile.timing.transfer_ns(engine, nbytes, self.pinned), nbytes, is_memcpy=True
        )
        self.host_step = (self._host_step_name(), profile.timing.host_ns(nbytes), nbytes)
        self.loop = Loop(elements, self.device_converts)

        self.detour: Detour | None = None
        if self.device_converts or not (direct or device_layout.contiguous):
            self.detour = Detour(
                elements,
                self.device_converts,
                converts_first=self.upload != self.device_converts,
                device=self.device,
            )
            leg = self.detour.legs[self.upload].elements
            self.operator = DeviceOperator(
                profile, rules.transfer_cast_kernel if leg.casts else rules.kernel, leg
            )

    def _host_step_name(self) -> str:
        if self.host_converts:
            return "cast on host"
        if self.host_packs:
            return "pack on host" if self.upload else "unpack on host"
        return "stage on host"

    def why_it_blocks(self) -> tuple[str, str]:
        """The causes, and the changes that together would make the copy asynchronous."""
        elements, side = self.elements, "source" if self.upload else "destination"
        causes = []
        if not self.host_is_pinned:
            causes.append((f"its {side} is pageable", f"pin the {side} with pin_memory()"))
        if self.host_packs:
            how = "broadcast" if self.upload and elements.broadcasts else "strided"
            causes.append(
                (
                    f"its {side} is {how}, so the host goes through a pageable temporary",
                    "transfer a contiguous tensor and rearrange it on the device",
                )
            )
        if self.host_converts:
            causes.append(
                (
                    f"the host converts {elements.src.dtype.name} to {elements.dst.dtype.name} "
                    "in a pageable temporary",
                    "transfer without changing dtype and convert on the device",
                )
            )
        return "; ".join(cause for cause, _ in causes), ", and ".join(fix for _, fix in causes)


class Memcpy:
    """The step that crosses the link, and the waits round it. Where a row has no other step, it is the plan."""

    def __init__(self, row: Row) -> None:
        self.row = row

    def run(self, dst: View, src: View, move: Move | None = None) -> None:
        row = self.row
        host = src if row.upload else dst
        runtime = (dst if row.upload else src).storage.runtime
        if not runtime.data and not row.upload:
            dst.storage.has_data = False
        if host.storage.runtime is not runtime:
            dst = dst.adopted_by(runtime)
            src = src.adopted_by(runtime)
            host = src if row.upload else dst
        action, args = move or row.loop.move(runtime, dst, src)
        reads = src.spans() if row.pinned or not row.upload else ()
        writes = dst.spans() if row.pinned or row.upload else ()
        command = Command(row.op, here(), reads, writes, action, args)
        stream = runtime.host.current_stream(row.device)
        if row.waits:
            with runtime.lock:
                self._issue_and_wait(runtime, stream, command)
            return
        if row.pinned:
            # The pinned allocator can tell which block this is from the storage's owner, or else from the
            # address, which must be the block's first.
            allocation = host.storage.allocation
            if allocation is not None and (host.storage.tracked or host.address == allocation.address):
                runtime.memory.record_stream(allocation, stream)
        runtime.issuer.issue(command, stream)

    def _issue_and_wait(self, runtime: Runtime, stream: Stream, command: Command) -> None:
        row = self.row
        if row.synchronizes_first and not runtime.host.has_seen_all_of(stream):
            runtime.waits.synchronize_stream(stream, row.wait_cause)
        runtime.issuer.issue(command, stream)
        start = runtime.host.now
        runtime.waits.synchronize_stream(stream, row.wait_cause)
        if row.non_blocking:
            cause, fix = row.why_it_blocks()
            message = f"this non-blocking {'upload' if row.upload else 'download'} blocks the host: {cause}"
            runtime.report("hidden-sync", message, fix=fix, cost_ns=runtime.host.now - start)


def _upload_in_steps(row: Row, memcpy: Memcpy, dst: View, src: View) -> None:
    runtime = dst.storage.runtime
    with runtime.lock:
        src = src.adopted_by(runtime)
        detour = row.detour
        landing = dst if detour is None else detour.allocate(runtime)
        if row.has_host_step or row.staged:
            src.touch(False, "copy_")
            # The host reads the source now. The transfer may do so instead if nothing can change it first.
            if runtime.data and (row.staged or _in_flight(src.storage)):
                src = _snapshot(runtime, src)
            runtime.host_work.spend(*row.host_step)
        if detour is None:
            memcpy.run(dst, src)
            return
        inward, onward = detour.moves(runtime, dst, landing, src, mover=0)
        memcpy.run(landing, src, inward)
        # Even after a blocking transfer, nothing waits for this step.
        issue(
            runtime, row.operator.op(landing), runtime.host.current_stream(row.device), dst, landing, onward
        )


def _in_flight(storage: Storage) -> bool:
    return storage.allocation is not None and storage.runtime.host_work.may_race(
        storage.allocation, write=False
    )


def _snapshot(runtime: Runtime, src: View) -> View:
    layout = like(src.layout, src.layout.dtype)
    snapshot = View(Storage.to_overwrite(runtime, layout), layout)
    copy_kernel(layout.dtype, layout.dtype, nbytes=layout.nbytes)(snapshot.array(), src.array())
    return snapshot


def _download_in_steps(row: Row, memcpy: Memcpy, dst: View, src: View) -> None:
    runtime = src.storage.runtime
    with runtime.lock:
        detour = row.detour
        if detour is None:
            memcpy.run(dst, src)
        else:
            packed = detour.allocate(runtime)
            inward, onward = detour.moves(runtime, dst, packed, src, mover=1)
            issue(runtime, row.operator.op(src), runtime.host.current_stream(row.device), packed, src, inward)
            memcpy.run(dst, packed, onward)
        if row.has_host_step:
            dst.adopted_by(runtime).touch(True, "copy_")
            runtime.host_work.spend(*row.host_step)


def plan_transfer(
    elements: Elements, dst: Place, src: Place, non_blocking: bool, legacy: bool = False
) -> Plan:
    row = Row(elements, dst, src, non_blocking, legacy)
    memcpy = Memcpy(row)
    if row.detour is None and not row.has_host_step and not row.staged:
        return memcpy.run
    return partial(_upload_in_steps if row.upload else _download_in_steps, row, memcpy)
