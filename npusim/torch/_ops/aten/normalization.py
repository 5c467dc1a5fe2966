"""Batch, layer and group norms, and softmax."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.aten.shared import using
from npusim.torch._ops.spec import Arguments, define

_RUNNING = ("running_mean", "running_var")


def _batch_norm_uses(arguments: Arguments) -> dict[str, Use]:
    """Whatever the schema declares, the running statistics are updated in training and only read otherwise."""
    return dict.fromkeys(_RUNNING, Use.READ_AND_WRITE if arguments.get("training", True) else Use.READ)


def _batch_norm_backward_uses(arguments: Arguments) -> dict[str, Use]:
    """In training the gradient comes from the batch's own statistics."""
    return dict.fromkeys(_RUNNING, Use.SHAPE_ONLY) if arguments["train"] else {}


define("native_batch_norm _native_batch_norm_legit batch_norm_update_stats", uses=_batch_norm_uses)
define("native_batch_norm_backward", uses=_batch_norm_backward_uses)
define("native_layer_norm_backward", uses=using(Use.SHAPE_ONLY, "bias"))
define("_safe_softmax", is_one_kernel=True)
