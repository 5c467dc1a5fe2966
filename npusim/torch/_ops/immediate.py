"""Calls that are computed at issue: their results are numbers, or have shapes that depend on values."""

from __future__ import annotations

import sys
from typing import Any

import torch

from npurt import Command, NoDataError, WaitCause, current_runtime, here, sites
from npusim._tensors import copying
from npusim._tensors.storage import View
from npusim.torch._backend import generators, storage
from npusim.torch._compat import private
from npusim.torch._ops import cost, execution, rehearsal, results
from npusim.torch._ops.call import Call
from npusim.torch._ops.operator import Operator

# On hardware these count first, and fill their result from the operands after the host has read the count.
_READ_AGAIN = frozenset({"aten::bincount", "aten::masked_select", "aten::nonzero"})
_EXTREMES = frozenset({"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"})
_HOST_CHECKS_STD = torch.__version__ < "2.14"


def no_data(name: str) -> NoDataError:
    place = sites.place(sites.here())
    return NoDataError(f"{name} at {place} needs a tensor's values, but the simulation runs without data")


def item(tensor: torch.Tensor) -> Any:
    """`_local_scalar_dense`, which reads the first element."""
    view = storage.view_of(tensor)
    runtime = view.storage.runtime
    if _is_asked_only_off_cuda():
        if not runtime.data:
            return False
        runtime.waits.run_ahead(runtime.host.current_stream(view.storage.device))
        return bool(view.array())
    if not runtime.data:
        raise no_data("item()")
    if view.layout.numel > 1:
        view = View(view.storage, view.layout.restrided((), ()), view.offset)
    return copying.read_scalar(view)


def normal(launch: execution.Kernel, mean: Any, std: torch.Tensor, **options: Any) -> Any:
    """`normal` with a tensor for `std`. Until torch 2.14, CUDA's host reads its least element before drawing."""
    runtime = current_runtime()
    checked = runtime.profile.platform == "cuda" and _HOST_CHECKS_STD
    if checked and not std.is_cpu and std.numel() and not std.is_complex():
        valid = std.min().ge(0)
        if not runtime.data:
            runtime.waits.synchronize_stream(
                runtime.host.current_stream(std.get_device()), WaitCause("aten::normal")
            )
        elif not valid.item():
            raise RuntimeError("normal expects all elements of std >= 0.0")
    return launch(mean, std, **options)


def _is_asked_only_off_cuda() -> bool:
    """Whether a derivative is asking if an extreme is NaN. On CUDA it takes a path with no such wait."""
    node = private.running_node()
    if node is None or node.name() not in _EXTREMES:
        return False
    # A hook on the same node may call `item` too, but then a frame of the program's lies in between.
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code.co_name == "run_backward"


def run(operator: Operator, synchronises: bool, /, *args: Any, **options: Any) -> Any:
    """Compute a call now, and queue a task that writes its results.

    If hardware would not synchronise, the earlier work is run without the host learning of it, so that no
    race is hidden.
    """
    call = Call(operator, args, options)
    runtime, reads = call.runtime, call.spans(written=False)
    if not runtime.data:
        raise no_data(operator.base)
    stream = runtime.host.current_stream(call.device)
    if synchronises:
        runtime.issuer.issue(Command(cost.op_for(call, ()), here(), tuple(reads)), stream)
        runtime.waits.synchronize_stream(stream, WaitCause(operator.base))
        reads = reads if operator.base in _READ_AGAIN else []
    else:
        runtime.waits.run_ahead(stream)
    seed = generators.draw_seed(call.named.get("generator"), call.device) if operator.random else 0
    outcome = rehearsal.on_values(call, seed)
    results.apply_resizes(call.named, results.resizes(call, outcome))

    computed = [tensor for _, tensor in outcome.fresh]
    layouts = [rehearsal.layout_for(tensor) for tensor in computed]
    fresh = [storage.allocate(runtime, layout, call.device) for layout in layouts]
    destinations: list[torch.Tensor] = [*fresh]
    for argument, stand_in in zip(call.arguments, outcome.stand_ins, strict=True):
        if argument.written:
            destinations.append(argument.tensor)
            computed.append(stand_in)
    views = [storage.view_of(tensor) for tensor in destinations]
    writes = [span for view in views for span in view.spans()]
    if writes or not synchronises:
        work: tuple[Any, ...] = execution.store, ([storage.alias_of(view) for view in views], computed), {}
        runtime.issuer.issue(
            Command(cost.op_for(call, layouts), here(), tuple(reads), tuple(writes), execution.execute, work),
            stream,
        )
    return results.assembler(call, outcome)(fresh, args, options)
