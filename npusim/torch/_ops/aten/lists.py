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
# Each of their copies goes to the copy planner.
define("_foreach_copy _foreach_copy_ _foreach_clone", is_one_kernel=False)


def _optimizer_uses(arguments: Arguments) -> dict[str, Use]:
    """The gradients are written only to undo a loss scale."""
    return {"grads": Use.READ} if arguments.get("grad_scale") is None else {}


define(
    "_fused_adam* _fused_sgd* _fused_adagrad*",
    is_one_kernel=True,
    shaped_by_tensors=True,
    uses=_optimizer_uses,
)
