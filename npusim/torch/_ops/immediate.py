"""Calls that are computed at issue: their results are numbers, or have shapes that depend on values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from npurt import HOST, NoDataError, WaitCause, sites
from npusim._tensors import copying
from npusim._tensors.launching import Operand, Use, launch, plan_kernel
from npusim._tensors.storage import View
from npusim.torch._backend import generators, storage
from npusim.torch._ops import execution, results, shape_inference
from npusim.torch._ops.call import Call
from npusim.torch._ops.operator import Operator


def no_data(name: str) -> NoDataError:
    place = sites.place(sites.here())
    return NoDataError(f"{name} at {place} needs a tensor's values, but the simulation runs without data")


def item(tensor: torch.Tensor) -> Any:
    """`_local_scalar_dense`, which reads the first element."""
    if not storage.view_of(tensor).storage.runtime.data:
        raise no_data("item()")
    return read_number(tensor, None)


def read_number(tensor: torch.Tensor, without_data: Any) -> Any:
    """Download a device tensor's first element, as an operator does that needs it on the host.

    In a simulation without data the host waits just the same, and gets `without_data`.
    """
    view: View = storage.view_of(tensor)
    if view.layout.numel > 1:
        view = View(view.storage, view.layout.restrided((), ()), view.offset)
    if view.storage.runtime.data:
        return copying.read_scalar(view)
    copying.convert(view, HOST, view.layout.dtype)
    return without_data


def run(operator: Operator, synchronises: bool, /, *args: Any, **options: Any) -> Any:
    """Compute a call now, and queue a task that writes its results.

    If hardware would not synchronise, the earlier work is run without the host learning of it, so that no
    race is hidden.
    """
    call = Call(operator, *operator.replace_tensors(args, options, _read_if_on_host))
    runtime = call.runtime
    if not runtime.data:
        raise no_data(operator.base)
    call.leave_private_formats()
    read = [argument.view for argument in call.arguments if argument.use is Use.READ]
    if synchronises:
        counting = call.plan_kernel(())
        is_in_library = counting.wait_before is not None and counting.wait_before.hidden_from_pytorch
        counting = replace(
            counting, writes=(), wait_after=WaitCause(operator.base, hidden_from_pytorch=is_in_library)
        )
        launch(runtime, call.device, counting, [argument.view for argument in call.arguments], None)
        if not operator.spec.rereads_operands:
            read = []
    else:
        runtime.waits.run_ahead(runtime.host.current_stream(call.device))
    seed = generators.draw_seed(call.named.get("generator"), call.device) if operator.random else 0
    trial = shape_inference.on_values(call, seed)
    results.apply_resizes(call.named, results.resizes(call, trial))

    computed = [result.tensor for result in trial.fresh]
    fresh = [
        storage.allocate(runtime, shape_inference.layout_for(tensor), call.device) for tensor in computed
    ]
    destinations = list(fresh)
    for argument, stand_in in zip(call.arguments, trial.stand_ins, strict=True):
        if argument.use.writes:
            destinations.append(argument.tensor)
            computed.append(stand_in)
    written = [storage.view_of(tensor) for tensor in destinations]
    if not synchronises or any(view.layout.numel for view in written):
        operands = [Operand(view.layout, Use.WRITE) for view in written]
        operands += [Operand(view.layout, Use.READ) for view in read]
        storing = plan_kernel(runtime.profile, operator.base, operands)
        launch(runtime, call.device, storing, [*written, *read], partial(_store, computed))
    return results.assembler(call, trial)(fresh, args, options)


def _read_if_on_host(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_cpu else tensor


def _store(computed: Sequence[torch.Tensor], *aliases: torch.Tensor) -> None:
    execution.call_on_cpu(execution.store, (aliases[: len(computed)], computed), {})
