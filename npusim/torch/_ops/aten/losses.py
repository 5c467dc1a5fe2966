"""Losses."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.aten.shared import using
from npusim.torch._ops.spec import define

define("nll_loss_backward nll_loss2d_backward", uses=using(Use.SHAPE_ONLY, "self"))
define("_ctc_loss*", host_arguments=frozenset({"input_lengths", "target_lengths"}))
