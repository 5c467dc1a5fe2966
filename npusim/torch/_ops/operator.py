"""What is known of an operator before any call: from its schema, its tags, and where those fall short."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from npusim.torch._compat import private

Options = dict[str, Any]

# Schemas do not declare these writes. They happen only in training.
_UNDECLARED_WRITES = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
}
# Arguments that hardware takes from the host, whatever their shape.
_HOST_ARGUMENTS = frozenset({"scalars", "input_lengths", "target_lengths"})
# Only these, with the elementwise ones, have numbers that cannot change a result's shape.
_SHAPED_BY_TENSORS = (
    "aten::_foreach_",
    "aten::_fused_",
    "aten::fill_",
    "aten::masked_fill",
    "aten::index_fill",
)
# Untagged, though each element of the result depends on the same element of the operands alone.
_ELEMENTWISE = frozenset({"aten::fill_", "aten::zero_", "aten::masked_fill_", "aten::floor_divide_"})
# Tagged as random, but the first has no dropout and the second repeats that of its forward kernel.
_NOT_RANDOM = frozenset(
    {
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_efficient_attention_backward",
    }
)
# Their shapes are static, yet on hardware the host waits for them, to read a status or a range.
_WAITED_FOR = frozenset(
    {"aten::_linalg_eigh", "aten::_linalg_eigvals", "aten::_linalg_svd", "aten::cholesky", "aten::linalg_eig"}
)


class Operator:
    """One overload, such as "aten::add.Tensor"."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.base = name.partition(".")[0]
        self.call, self.schema, self.tags = private.overload(name)
        self.is_aten = name.startswith("aten::")
        arguments = self.schema.arguments
        self.names: list[str] = [argument.name for argument in arguments]
        self.outs = tuple(argument.name for argument in arguments if argument.is_out)
        self._declared_writes = frozenset(argument.name for argument in arguments if argument.is_write)
        self.foreach = name.startswith("aten::_foreach_")
        self.elementwise = torch.Tag.pointwise in self.tags or self.base in _ELEMENTWISE
        self.shaped_by_tensors = self.elementwise or name.startswith(_SHAPED_BY_TENSORS)
        # The dispatcher applies the lazy conjugate and negative bits first, unless an operator opts out.
        self.sees_lazy_bits = self.has_kernel("Conjugate") or self.has_kernel("Negative")
        # Operators outside aten are seldom tagged, and one that drew from the CPU's generator when its task
        # ran would make the program's random numbers depend on the schedule.
        tagged = torch.Tag.nondeterministic_seeded in self.tags
        self.random = (tagged and self.base not in _NOT_RANDOM) or not self.is_aten

    def named(self, args: Sequence[Any], options: Options) -> Options:
        """A call's arguments by name. The dispatcher leaves out those that have their defaults."""
        return dict(zip(self.names, args, strict=False), **options)

    def tensors(self, args: Sequence[Any], options: Options) -> Iterator[tuple[str, torch.Tensor]]:
        """Every tensor of a call, in order, with the name of its argument."""
        for name, value in self.named(args, options).items():
            for item in value if isinstance(value, list) else (value,):
                if isinstance(item, torch.Tensor):
                    yield name, item

    def replace_tensors(
        self, args: Sequence[Any], options: Options, replace: Callable[[str, torch.Tensor], torch.Tensor]
    ) -> tuple[list[Any], Options]:
        """The same call on other tensors. They are visited in the order of `tensors`."""
        new_args = [_replaced(name, value, replace) for name, value in zip(self.names, args, strict=False)]
        return new_args, {name: _replaced(name, value, replace) for name, value in options.items()}

    def writes(self, named: Options) -> frozenset[str]:
        """The names of the arguments that a call writes to."""
        if named.get("training", True):
            return self._declared_writes.union(_UNDECLARED_WRITES.get(self.base, ()))
        return self._declared_writes

    def takes_from_host(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether hardware accepts a CPU tensor for an argument that it only reads."""
        # Operators outside aten make their own rules, and often take lengths or offsets from the host.
        if not self.is_aten or name in _HOST_ARGUMENTS:
            return True
        return not tensor.dim() and name != "index" and self.base != "aten::equal"

    def needs_values(self, named: Options) -> bool:
        """Whether the host has to see values before it can return, so that hardware synchronises."""
        if self.base == "aten::index" or named.get("output_size") is not None:
            return False  # Masks have been turned into indices by now; and a given size is trusted.
        return bool(self.tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})

    def is_waited_for(self, named: Options) -> bool:
        if self.base == "aten::histc":
            return bool(named.get("min", 0) == named.get("max", 0))
        return self.base in _WAITED_FOR

    def has_kernel(self, key: str) -> bool:
        return private.has_kernel(self.name, key)

    @cached_property
    def out_variant(self) -> Operator | None:
        """The overload that does the same into given tensors, if it can be trusted with our blocks."""
        if not self.is_aten or self._declared_writes:
            return None
        wanted = [(argument.name, str(argument.type)) for argument in self.schema.arguments]
        for schema in private.schemas_of(self.base):
            given = [
                (argument.name, str(argument.type)) for argument in schema.arguments if not argument.is_out
            ]
            name = f"{schema.name}.{schema.overload_name}"
            if given == wanted and len(schema.arguments) > len(given) and private.has_kernel(name, "CPU"):
                return operator(name) if self._keeps_outs() else None
        return None

    @cached_property
    def fills_outs_as_given(self) -> bool:
        """Whether this `out=` overload leaves outputs of the right shape where and as they are."""
        siblings = (
            f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in private.schemas_of(self.base)
        )
        return self.is_aten and any(operator(name)._keeps_outs() for name in siblings if _is_registered(name))

    def _keeps_outs(self) -> bool:
        # Linear algebra restrides and conjugates its outputs, and a loss grows its own before reducing it.
        # A structured kernel is otherwise the very code that the functional overload runs.
        if "linalg" in self.base or "reduction" in self.names:
            return False
        structured = self.has_kernel("CompositeExplicitAutogradNonFunctional")
        return structured or self.elementwise or self.base == "aten::index_select"


def _replaced(name: str, value: Any, replace: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_replaced(name, item, replace) for item in value]
    return replace(name, value) if isinstance(value, torch.Tensor) else value


@cache
def _dispatched_names() -> frozenset[str]:
    return frozenset(private.all_operator_names())


def _is_registered(name: str) -> bool:
    """TorchScript has overloads of its own under aten's names, which the dispatcher does not know."""
    return name in _dispatched_names()


operator = cache(Operator)
