"""`copy_`: the checks that every copy passes, and the choice of its plan."""

from functools import lru_cache, partial

from npurt import HOST
from npusim._layout import Layout, overlap
from npusim._support.warning import warn_once
from npusim._tensors.copying import private_formats, sharing
from npusim._tensors.copying.local import PeerCopy, plan_on_device, plan_on_host
from npusim._tensors.copying.plan import Elements, Guard, Plan
from npusim._tensors.copying.transfers import plan_transfer
from npusim._tensors.storage import Place, View

CACHED_PLANS = 4096


def copy(dst: View, src: View, non_blocking: bool = False) -> None:
    """`dst.copy_(src, non_blocking)`, with the steps, waits and refusals of the simulation's profile."""
    target = dst.storage
    source = src.storage
    if target.allocation is source.allocation and target.device == source.device:
        _copy_within_memory(dst, src)
    else:
        _checked_plan(dst.layout, src.layout, target.place, source.place, non_blocking)(dst, src)


def _copy_within_memory(dst: View, src: View) -> None:
    """Copy between views that might overlap: both are in one block, or both are in pageable memory."""
    target = dst.storage
    source = src.storage
    if target is source and sharing.same_data(dst, src):
        return
    # A private format goes through temporaries, which makes any overlap harmless.
    if target.private or not sharing.share_bytes(dst, src):
        _checked_plan(dst.layout, src.layout, target.place, source.place, False)(dst, src)
        return
    sharing.check_destination(dst.layout)
    rule = "dense" if target.device == HOST else target.runtime.profile.copy.overlap_check
    sharing.refuse_partial_overlap(dst, src, rule)
    harmless = sharing.in_place(dst, src) or sharing.repeats_own_slice(dst, src)
    guard = sharing.from_snapshot if harmless else sharing.row_by_row
    plan = _checked_plan(dst.layout, src.layout, target.place, source.place, False, guard)
    if not harmless:
        sharing.report_shared(dst, src, "copy_")
    plan(dst, src)


def copy_ignoring_overlaps(dst: View, src: View) -> None:
    """Copy with no refusal or finding for overlaps, for a caller that does not care which write wins."""
    if dst.layout.dtype is not src.layout.dtype or dst.storage.device != src.storage.device:
        raise RuntimeError("a copy that ignores overlaps needs tensors of one dtype on one device")
    overlaps = overlap.overlaps_itself(dst.layout) or sharing.share_bytes(dst, src)
    elements = Elements(dst.layout, src.layout, sharing.row_by_row if overlaps else None)
    _plan(elements, dst.storage.place, src.storage.place, False)(dst, src)


@lru_cache(CACHED_PLANS)
def _checked_plan(
    dst: Layout, src: Layout, target: Place, source: Place, non_blocking: bool, guard: Guard | None = None
) -> Plan:
    device = source if target.device == HOST else target
    if not dst.numel and device.device != HOST and device.profile.copy.empty_skips_checks:
        return _nothing
    sharing.check_destination(dst)
    collides = overlap.overlaps_itself(dst)
    elements = Elements(dst, src, sharing.row_by_row if collides else guard)
    plan = _plan(elements, target, source, bool(non_blocking))
    return partial(_report_then, plan) if collides else plan


def _plan(elements: Elements, target: Place, source: Place, non_blocking: bool) -> Plan:
    if not elements.dst.numel:
        return _nothing
    if elements.src.dtype.is_complex and not elements.dst.dtype.is_complex:
        warn_once("Casting complex values to real discards the imaginary part")
    if target.private or source.private:
        return private_formats.plan_copy(elements, target, source, non_blocking, _plan)
    if target.device == source.device:
        return plan_on_host(elements) if target.device == HOST else plan_on_device(elements, target)
    if HOST in (target.device, source.device):
        return plan_transfer(elements, target, source, non_blocking)
    return PeerCopy(elements, target, source)


def _nothing(dst: View, src: View) -> None:
    """The plan for an empty destination."""


def _report_then(plan: Plan, dst: View, src: View) -> None:
    sharing.report_self_overlap(dst, "copy_")
    plan(dst, src)
