"""Batch, layer and group norms, and softmax."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.spec import Arguments, define

_RUNNING = ("running_mean", "running_var")
# The batch's own, by all the names that the backward operators give them.
_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "save_var")


def _batch_norm_uses(arguments: Arguments) -> dict[str, Use]:
    """Whatever the schema declares, the running statistics are updated in training and only read otherwise."""
    return dict.fromkeys(_RUNNING, Use.READ_AND_WRITE if arguments.get("training", True) else Use.READ)


def _unread(*names: str) -> dict[str, Use]:
    return dict.fromkeys(names, Use.SHAPE_ONLY)


def _backward_uses(arguments: Arguments) -> dict[str, Use]:
    """Only the input's gradient needs the weight, and the bias's needs nothing but the incoming one."""
    wants_input, wants_weight, _ = arguments["output_mask"]
    if wants_input:
        return _unread("bias")
    return _unread("bias", "weight", *(() if wants_weight else ("input", *_STATISTICS, *_RUNNING)))


def _batch_norm_backward_uses(arguments: Arguments) -> dict[str, Use]:
    """Training uses the batch's own statistics. Evaluation only scales the incoming gradient for the input's."""
    uses = _backward_uses(arguments)
    if arguments.get("train", arguments.get("update")):
        return uses | _unread(*_RUNNING)
    wants_weight = arguments["output_mask"][1]
    return uses | _unread(*_STATISTICS, *(() if wants_weight else ("input", "running_mean")))


define("native_batch_norm _native_batch_norm_legit batch_norm_update_stats", uses=_batch_norm_uses)
define("native_batch_norm_backward batch_norm_backward", uses=_batch_norm_backward_uses)
define("native_layer_norm_backward native_group_norm_backward", uses=_backward_uses)
define("_safe_softmax", is_one_kernel=True)
