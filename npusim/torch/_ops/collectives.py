"""Collectives on the host, which gloo runs."""

from __future__ import annotations

from npusim._tensors.launching import Use
from npusim.torch._ops.spec import Arguments, define


def _leaves_result_in_first_argument(arguments: Arguments) -> dict[str, Use]:
    return {next(iter(arguments)): Use.READ_AND_WRITE}


# Their schemas declare no writes.
define("*_", namespace="c10d", uses=_leaves_result_in_first_argument)
# Its root only reads.
define("broadcast_", namespace="c10d", uses=None)
