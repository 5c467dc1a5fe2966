"""Working out, once for each signature, how its calls are launched."""

from __future__ import annotations

from functools import partial
from typing import Any

from npusim._layout import overlap
from npusim._tensors import copying
from npusim.torch._backend import storage
from npusim.torch._compat import private
from npusim.torch._ops import cost, cpu_kernels, execution, immediate, indexing, overlaps, rehearsal, results
from npusim.torch._ops.call import Call
from npusim.torch._ops.execution import Kernel
from npusim.torch._ops.operator import Operator
from npusim.torch._ops.rehearsal import Outcome


class Plan:
    """How to queue a call. Positions count the call's spans: its device tensors that have elements."""

    def __init__(self, call: Call, outcome: Outcome) -> None:
        self.operator = operator = call.operator
        self.device = call.device
        fresh = outcome.fresh
        self.outputs = tuple(rehearsal.layout_for(tensor) for _, tensor in fresh)
        self.op = cost.op_for(call, self.outputs)
        self.assemble = results.assembler(call, outcome)
        self.action = execution.execute if call.runtime.data else None

        spanned = [argument for argument in call.arguments if argument.view.layout.numel]
        self.read = tuple(position for position, argument in enumerate(spanned) if not argument.written)
        self.written = tuple(position for position, argument in enumerate(spanned) if argument.written)
        self.may_overlap = bool(self.written) and overlaps.is_sensitive(operator)
        self.overlaps_itself = operator.elementwise and any(
            overlap.overlaps_itself(spanned[position].view.layout) for position in self.written
        )
        target = indexing.target_of(call)
        self.indexed = None if target is None else target.view.layout
        self.waited_for = operator.is_waited_for(call.named)

        # Results go straight into our blocks, as the options named `outs`, where an overload allows it.
        # Otherwise those at the places `copied` are copied in.
        self.outs: tuple[str, ...] = ()
        self.copied = tuple(position for position, _ in fresh)
        variant = operator.out_variant
        if variant is not None and len(variant.outs) == len(fresh) and not call.widened:
            self.outs, self.kernel = variant.outs, cpu_kernels.kernel_for(call, variant)
        else:
            self.kernel = cpu_kernels.kernel_for(call, operator)
            if operator.outs and not operator.fills_outs_as_given:
                self.kernel = partial(execution.through_scratch, self.kernel, operator.outs)

        #: The commonest kind of call: it only reads, and the kernel writes its one result in place.
        self.simple = (
            len(self.outs) == 1
            and self.outputs[0].numel > 0
            and not (self.written or operator.random or self.waited_for or target)
        )


def plan_for(call: Call, launch: Kernel) -> Plan | Kernel:
    """A plan, or a function to hand calls with this signature to. `launch` is the operator's own kernel."""
    operator = call.operator
    if operator.foreach and call.misplaced():
        # Hardware falls back to one call for each tensor, and so accepts lists that span devices.
        return private.kernel_for(operator.name, "CPU")
    if private.has_python_kernel(operator.name, "CUDA") and not operator.is_aten:
        # It was written for device tensors, so whatever it calls is simulated.
        return private.kernel_for(operator.name, "CUDA")
    if not cpu_kernels.exists(operator):
        raise call.runtime.refuse(f"{operator.name} (it has no CPU kernel to run in its place)")
    call.check_devices()
    if any(argument.view.storage.private for argument in call.arguments):
        return partial(_in_base_formats, operator, launch)
    if operator.needs_values(call.named):
        return partial(immediate.run, operator, True)
    if operator.is_aten:
        outcome = rehearsal.predict(call)
    else:
        # Foreign code may have side effects and untagged dynamic shapes, so only its meta kernel is asked.
        try:
            outcome = rehearsal.on_meta(call)
        except Exception as error:
            return partial(immediate.run, operator, "data-dependent" in str(error))
        if any(isinstance(value, (int, float, complex)) for value in execution.flattened(outcome.result)):
            return partial(immediate.run, operator, False)
    if resizes := results.resizes(call, outcome):
        return partial(_resized_first, operator, launch, resizes)
    return Plan(call, outcome)


def _resized_first(
    operator: Operator, launch: Kernel, resizes: results.Resizes, /, *args: Any, **options: Any
) -> Any:
    results.apply_resizes(operator.named(args, options), resizes)
    return launch(*args, **options)


def _in_base_formats(operator: Operator, launch: Kernel, /, *args: Any, **options: Any) -> Any:
    """Convert the tensors in private NPU formats, launch, and convert back those that were written."""
    call = Call(operator, args, options)
    converted = {
        id(argument.tensor): (argument, storage.tensor_of(copying.to_base_format(argument.view)))
        for argument in call.arguments
        if argument.view.storage.private
    }
    plain_args, plain_options = operator.replace_tensors(
        args, options, lambda _, tensor: converted[id(tensor)][1] if id(tensor) in converted else tensor
    )
    result = launch(*plain_args, **plain_options)
    for argument in call.arguments:
        if argument.written and id(argument.tensor) in converted:
            plain = converted[id(argument.tensor)][1]
            copying.from_base_format(argument.view, storage.view_of(plain))
            result = argument.tensor if result is plain else result
    return result
