"""The kernel that nearly all operators share: check the call now, and run the CPU's kernel as a task."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from npurt import Command, Indexed, Span, WaitCause, current_runtime, here
from npusim.torch._backend import generators, storage
from npusim.torch._backend.interrupts import before_launch
from npusim.torch._backend.storage import allocate_operand
from npusim.torch._compat.private import no_torch_function
from npusim.torch._ops import execution, indexing, overlaps
from npusim.torch._ops.arguments import gather
from npusim.torch._ops.call import Call
from npusim.torch._ops.execution import Kernel
from npusim.torch._ops.operator import Operator, Options, operator
from npusim.torch._ops.planning import Plan, plan_for

if TYPE_CHECKING:
    from npurt import Runtime

CACHED_PLANS = 2048  # for each operator

_default_dtype = torch.get_default_dtype


def deferred(name: str) -> Kernel:
    """The device's kernel for an overload. It learns about the operator at its first call."""
    plans: dict[tuple[Any, ...], Plan | Kernel] = {}
    known: Operator | None = None

    def launch(*args: Any, **options: Any) -> Any:
        nonlocal known
        if before_launch:
            for hook in tuple(before_launch):
                hook(name, args)
        if known is None:
            known = operator(name)
        runtime = current_runtime()
        signature: list[Any] = [runtime.data, _default_dtype()]
        spans: list[Span] = []
        values = gather(args, runtime, known, signature, spans)
        cpu_options = {}
        if options:
            signature += options
            gathered = gather(options.values(), runtime, known, signature, spans)
            cpu_options = dict(zip(options, gathered, strict=True))
            if "device" in options:
                signature += runtime.profile, runtime.host.current_device()
        key = tuple(signature)
        plan = plans.get(key)
        if plan is None:
            if len(plans) >= CACHED_PLANS:
                plans.clear()
            with no_torch_function():
                plan = plans[key] = plan_for(Call(known, args, options), launch)
        if type(plan) is not Plan:
            with no_torch_function():
                return plan(*args, **options)  # type: ignore[operator]
        return _queue(plan, runtime, args, options, values, cpu_options, spans)

    return launch


def _queue(
    plan: Plan,
    runtime: Runtime,
    args: Sequence[Any],
    options: Options,
    values: list[Any],
    cpu_options: Options,
    spans: list[Span],
) -> Any:
    """Launch a call of any kind. `values` and `cpu_options` are `args` and `options` for the CPU's kernel."""
    known, kernel, device = plan.operator, plan.kernel, plan.device
    if known.random:
        seed = generators.draw_seed(known.named(args, options).get("generator"), device)
        kernel = partial(execution.seeded, known, kernel, seed)
    if plan.indexed is not None:
        allocation, region = spans[0]
        footprint = Indexed(region)
        spans[0] = Span(allocation, footprint.region())
        kernel = partial(indexing.settling, kernel, known, plan.indexed, footprint)
    if plan.written:
        reads, writes = [spans[at] for at in plan.read], [spans[at] for at in plan.written]
        if plan.may_overlap and (plan.overlaps_itself or not dict(writes).keys().isdisjoint(dict(reads))):
            with no_torch_function():
                overlaps.check(known, args, options)
    else:
        reads, writes = spans, []

    fresh = []
    targets: list[Any] = []
    for layout in plan.outputs:
        if layout.numel:
            tensor, allocation, operand = allocate_operand(runtime, layout, device)
            writes.append(Span(allocation, operand.region))
            targets.append(operand.alias)
        else:
            tensor = storage.allocate(runtime, layout, device)
            targets.append(storage.empty_alias(layout))
        fresh.append(tensor)
    if plan.outs:
        cpu_options.update(zip(plan.outs, targets, strict=True))
    elif targets:
        kernel = partial(execution.copying_results, kernel, plan.copied, targets)

    stream = runtime.host.current_stream(device)
    if reads or writes:
        runtime.issuer.issue(
            Command(plan.op, here(), tuple(reads), tuple(writes), plan.action, (kernel, values, cpu_options)),
            stream,
        )
    if plan.waited_for:
        runtime.waits.synchronize_stream(stream, WaitCause(known.base))
    return plan.assemble(fresh, args, options)
