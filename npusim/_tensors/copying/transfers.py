"""Copies between host and device.

Each has exactly one transfer, of contiguous bytes. Packing, broadcasting and casting are steps before or
after it: on the host, through a pageable temporary, or on the device, through a block of its allocator.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from npurt import DOWNLOAD, HOST, UPLOAD, Command, Op, here, wait_causes
from npusim._kernels import copy_kernel
from npusim._layout import like
from npusim._tensors.copying.plan import Detour, DeviceOperator, Elements, Loop, Move, Plan, issue
from npusim._tensors.storage import Place, Storage, View

if TYPE_CHECKING:
    from npurt import Runtime, Stream


class Transfer(ABC):
    """One row of the profile's decision table.

    `legacy` is torch_npu's older path, which private formats take: it casts on the host.
    """

    upload: bool

    def __init__(
        self, elements: Elements, device: Place, host: Place, non_blocking: bool, legacy: bool
    ) -> None:
        profile, rules = device.profile, device.profile.copy
        dst, src = elements.dst, elements.src
        host_layout, device_layout = (src, dst) if self.upload else (dst, src)
        self.elements = elements
        self.device = device.device
        self.non_blocking = non_blocking
        self.host_is_pinned = host.pinned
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

    def __call__(self, dst: View, src: View) -> None:
        runtime = (dst if self.upload else src).storage.runtime
        with runtime.lock:
            stream = runtime.host.current_stream(self.device)
            if dst.storage.runtime is src.storage.runtime:
                self.take_steps(runtime, stream, dst, src)
            else:
                self.take_steps(runtime, stream, dst.adopted_by(runtime), src.adopted_by(runtime))
        if not (self.upload or runtime.data):
            dst.storage.has_data = False

    @abstractmethod
    def take_steps(self, runtime: Runtime, stream: Stream, dst: View, src: View) -> None: ...

    def transfer(self, runtime: Runtime, stream: Stream, host: View, device: View, move: Move) -> None:
        """Issue the transfer, and wait for it if this row does."""
        host_spans = host.spans() if self.pinned else ()
        if self.upload:
            command = Command(self.op, here(), host_spans, device.spans(), *move)
        else:
            command = Command(self.op, here(), device.spans(), host_spans, *move)
        if not self.waits:
            if self.pinned:
                record_use(host, stream)
            runtime.issuer.issue(command, stream)
            return
        wait = wait_causes.NON_BLOCKING_COPY if self.non_blocking else wait_causes.BLOCKING_COPY
        if self.synchronizes_first and not runtime.host.has_seen_all_of(stream):
            runtime.waits.synchronize_stream(stream, wait)
        runtime.issuer.issue(command, stream)
        start = runtime.host.now
        runtime.waits.synchronize_stream(stream, wait)
        if self.non_blocking:
            cause, fix = self._why_it_blocks()
            message = f"this non-blocking {'upload' if self.upload else 'download'} blocks the host: {cause}"
            runtime.report("hidden-sync", message, fix=fix, cost_ns=runtime.host.now - start)

    def _why_it_blocks(self) -> tuple[str, str]:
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


def record_use(host: View, stream: Stream) -> None:
    """Tell the pinned allocator that a stream uses a block, if it could work out which block that is.

    It looks at the storage's owner, and then at the address, which must be a block's first.
    """
    storage = host.storage
    allocation = storage.allocation
    if allocation is not None and (storage.tracked or host.address == allocation.address):
        storage.runtime.memory.record_stream(allocation, stream)


class Upload(Transfer):
    upload = True

    def take_steps(self, runtime: Runtime, stream: Stream, dst: View, src: View) -> None:
        detour = self.detour
        landing = dst if detour is None else detour.allocate(runtime)
        if self.has_host_step or self.staged:
            src.touch(False, "copy_")
            # The host reads the source now. The transfer may do so instead if nothing can change it first.
            if runtime.data and (self.staged or _in_flight(src.storage)):
                src = _snapshot(runtime, src)
            runtime.host_work.spend(*self.host_step)
        if detour is None:
            self.transfer(runtime, stream, src, dst, self.loop.move(runtime, dst, src))
        else:
            inward, onward = detour.moves(runtime, dst, landing, src, mover=0)
            self.transfer(runtime, stream, src, landing, inward)
            # Even after a blocking transfer, nothing waits for this step.
            issue(runtime, self.operator.op(landing), stream, dst, landing, onward)


def _in_flight(storage: Storage) -> bool:
    return storage.allocation is not None and storage.runtime.host_work.may_race(
        storage.allocation, write=False
    )


def _snapshot(runtime: Runtime, src: View) -> View:
    layout = like(src.layout, src.layout.dtype)
    snapshot = View(Storage.to_overwrite(runtime, layout), layout)
    copy_kernel(layout.dtype, layout.dtype, nbytes=layout.nbytes)(snapshot.array(), src.array())
    return snapshot


class Download(Transfer):
    upload = False

    def take_steps(self, runtime: Runtime, stream: Stream, dst: View, src: View) -> None:
        detour = self.detour
        if detour is None:
            self.transfer(runtime, stream, dst, src, self.loop.move(runtime, dst, src))
        else:
            packed = detour.allocate(runtime)
            inward, onward = detour.moves(runtime, dst, packed, src, mover=1)
            issue(runtime, self.operator.op(src), stream, packed, src, inward)
            self.transfer(runtime, stream, dst, packed, onward)
        if self.has_host_step:
            dst.touch(True, "copy_")
            runtime.host_work.spend(*self.host_step)


def plan_transfer(
    elements: Elements, dst: Place, src: Place, non_blocking: bool, legacy: bool = False
) -> Plan:
    if dst.device == HOST:
        return Download(elements, src, dst, non_blocking, legacy)
    return Upload(elements, dst, src, non_blocking, legacy)
