"""Which streams were current when each leaf's `AccumulateGrad` node was made.

The node is made for the first graph that uses the leaf, and lives as long as any graph holds it. So a loss that
is kept from an earlier step decides the stream on which later gradients are added. The node has no number to
tell its age by, so the first launch that uses the leaf writes the streams into the node's metadata.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from npurt import Runtime, current_runtime
from npusim._support.warning import warn_once
from npusim.torch._autograd import forward_streams
from npusim.torch._autograd.forward_streams import Run

_KEY = "npusim.first_use"
_alias = torch.ops.aten.alias.default._op
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


def note_uses(name: str, args: Sequence[Any]) -> None:
    """An operator is about to be launched. Autograd has made its leaves' nodes by now."""
    if torch.is_grad_enabled() or _is_in_custom_forward():
        _note_leaves(args)


def first_use(runtime: Runtime, node: Any) -> Run | None:
    noted_in, run = node.metadata.get(_KEY, (None, None))
    return run if noted_in is not None and noted_in() is runtime else None


def warn_of_mismatch() -> None:
    if torch._C._warn_on_accumulate_grad_stream_mismatch():  # type: ignore[attr-defined]
        warn_once(
            "The AccumulateGrad node's stream does not match that of its incoming gradient, so one waits for the "
            "other. The node was made on another stream, perhaps by an earlier graph that a kept loss still holds. "
            "torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False) turns this warning off."
        )


def _is_in_custom_forward() -> bool:
    """The forward of an `autograd.Function` turns off both modes of differentiation, and `no_grad` only one."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _note_leaves(args: Sequence[Any]) -> None:
    for each in args:
        if isinstance(each, torch.Tensor):
            with torch._C.DisableTorchFunction():
                if each.requires_grad:
                    _note(each if each._base is None else each._base)
        elif type(each) is list and each and isinstance(each[0], torch.Tensor):
            _note_leaves(each)


def _note(tensor: torch.Tensor) -> None:
    if not tensor.is_leaf or not tensor.requires_grad or tensor.is_inference():
        return
    # Python reaches the node only through a graph. This one is hidden from the program's modes and transforms.
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False),
        torch.set_grad_enabled(True),
    ):
        alias = _alias(tensor)
    if alias.grad_fn is not None:
        node: Any = alias.grad_fn.next_functions[0][0]
        if _KEY not in node.metadata:
            runtime = current_runtime()
            node.metadata[_KEY] = weakref.ref(runtime), forward_streams.starting_now(runtime)
