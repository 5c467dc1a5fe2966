"""Operators on lists of tensors: the `_foreach_` family, and the fused optimizers."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.aten.shared import using
from npusim.torch._ops.spec import Arguments, Overlap, define

define(
    "_foreach_*",
    is_one_kernel=True,
    shaped_by_tensors=True,
    overlap=Overlap.FOR_EACH,
    host_arguments=frozenset({"scalars"}),
)
define("_foreach_zero_", uses=using(Use.WRITE, "self"))
define("_foreach_zero", uses=using(Use.SHAPE_ONLY, "self"))
# Each of their copies goes to the copy planner.
define("_foreach_copy _foreach_copy_ _foreach_clone", is_one_kernel=False)


def _optimizer_uses(arguments: Arguments) -> dict[str, Use]:
    """The gradients are written only to undo a loss scale. The caller counts the steps."""
    is_scaled = arguments.get("grad_scale") is not None
    return {"grads": Use.READ_AND_WRITE if is_scaled else Use.READ, "state_steps": Use.READ}


def _checks_for_overflow(arguments: Arguments) -> bool:
    return arguments.get("found_inf") is not None


define("_fused_adam* _fused_sgd* _fused_adagrad*", is_one_kernel=True, shaped_by_tensors=True)
define("_fused_adam_ _fused_adamw_ _fused_adagrad_", uses=_optimizer_uses)
define("_fused_sgd_", uses=_optimizer_uses, waits_before={"ascend": _checks_for_overflow})
