"""Operators that exist only for accelerators, or take another path there, written in terms of others.

They sit above autograd, which records the operators that they call.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from npurt import WaitCause, current_runtime


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(hidden_gates, hidden_bias) + _biased(input_gates, input_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_update + hidden_update).sigmoid() + new, new


def widening(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A matrix product whose last argument is the dtype to accumulate and answer in."""
    return lambda *args, **options: product(*(factor.to(args[-1]) for factor in args[:-1]), **options)


def mask_is_left_aligned(tensor: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it turns to nested tensors, which the device lacks."""
    runtime = current_runtime()
    runtime.waits.synchronize_stream(
        runtime.host.current_stream(mask.get_device()), WaitCause("a check of the padding mask")
    )
    return False
