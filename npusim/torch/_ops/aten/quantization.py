"""Fake quantisation."""

from __future__ import annotations

from npusim.torch._ops.spec import Arguments, always, define


def _is_per_row(arguments: Arguments) -> bool:
    return bool(arguments.get("per_row_fake_quant", False))


def _checks_zero_points(arguments: Arguments) -> bool:
    """The host checks that integer ones are in range."""
    return not arguments["zero_point"].is_floating_point()


define("_fused_moving_avg_obs_fq_helper", waits_before={"cuda": _is_per_row})
define("fake_quantize_per_channel_affine_cachemask", waits_before={"cuda": _checks_zero_points})
# The host reads the scale and the zero point.
define("_fake_quantize_learnable_per_tensor_affine", waits_before={"cuda": always})
