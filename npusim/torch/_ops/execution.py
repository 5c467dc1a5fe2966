"""What runs when a kernel's task does. Nothing here may hold a device tensor, which would delay its free."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from npusim.torch._compat import private
from npusim.torch._compat.private import no_torch_function, torch_function_mode_is_on
from npusim.torch._ops.operator import Operator, Options

Kernel = Callable[..., Any]

# The CPU kernels for these are our own.
_TAKE_A_SEED = frozenset({"aten::native_dropout", "aten::_scaled_dot_product_efficient_attention"})
_FEW = 4


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Making a guard costs more than using one.
        self.plain_dispatch = private.plain_dispatch()


_thread = _PerThread()


def execute(kernel: Kernel, values: Sequence[Any], options: Options) -> None:
    """Run a kernel. The task may run inside any call, whose autocast or modes it must not inherit."""
    with _thread.plain_dispatch:
        if not torch_function_mode_is_on():
            kernel(*values, **options)
            return
        with no_torch_function():
            kernel(*values, **options)


def seeded(operator: Operator, kernel: Kernel, seed: int, /, *values: Any, **options: Any) -> Any:
    """Run a random kernel from a seed, and leave the CPU's generator as it was."""
    if operator.name in _TAKE_A_SEED:
        return kernel(*values, **options, seed=seed)
    if "generator" in operator.names:
        generator = private.CpuGenerator().manual_seed(seed)
        position = operator.names.index("generator")
        if position < len(values):
            return kernel(*values[:position], generator, *values[position + 1 :], **options)
        return kernel(*values, **{**options, "generator": generator})
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        return kernel(*values, **options)
    finally:
        torch.default_generator.set_state(state)


def copying_results(
    kernel: Kernel, positions: Sequence[int], targets: Sequence[torch.Tensor], /, *values: Any, **options: Any
) -> None:
    """Run a kernel that makes its own results, and move those at `positions` into our blocks."""
    results = flattened(kernel(*values, **options))
    if len(targets) > _FEW:
        private.copy_each(targets, [results[position] for position in positions])
        return
    for position, target in zip(positions, targets, strict=True):
        target.copy_(results[position])


def through_scratch(kernel: Kernel, outs: Sequence[str], /, *values: Any, **options: Any) -> Any:
    """Run an `out=` overload that may restride or replace its outputs, which a cached alias must not suffer."""
    given = {name: options[name] for name in outs if isinstance(options[name], torch.Tensor)}
    scratch = {name: alias.clone() for name, alias in given.items()}
    result = kernel(*values, **{**options, **scratch})
    store(list(given.values()), list(scratch.values()))
    return result


def store(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def flattened(result: Any) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)):
        return (result,)
    return [item for part in result for item in (part if isinstance(part, list) else (part,))]
