"""Losses."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.spec import Arguments, define

_MEAN = 1


def _nll_backward_uses(arguments: Arguments) -> dict[str, Use]:
    """Only a mean is divided by the total weight."""
    is_mean = arguments["reduction"] == _MEAN
    return {"self": Use.SHAPE_ONLY, "total_weight": Use.READ if is_mean else Use.SHAPE_ONLY}


define("nll_loss_backward nll_loss2d_backward", uses=_nll_backward_uses)
define("_ctc_loss*", host_arguments=frozenset({"input_lengths", "target_lengths"}))
