"""A call of an operator, taken apart. Only the slow paths make one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from npurt import current_runtime
from npusim._tensors.storage import View
from npusim.torch._backend import generators, storage
from npusim.torch._ops.operator import Operator, Options

if TYPE_CHECKING:
    from npurt import Span


class Argument(NamedTuple):
    """One device tensor of a call."""

    name: str
    tensor: torch.Tensor
    view: View
    written: bool


class Call:
    def __init__(self, operator: Operator, args: Sequence[Any], options: Options) -> None:
        self.operator = operator
        self.args = args
        self.options = options
        self.runtime = current_runtime()
        self.named = operator.named(args, options)
        self.writes = operator.writes(self.named)
        self.arguments = [
            Argument(name, tensor, storage.view_of(tensor), name in self.writes)
            for name, tensor in operator.tensors(args, options)
            if storage.is_simulated(tensor.device)
        ]
        #: The 16-bit dtype of a call that the CPU is to compute in float32.
        self.widened: torch.dtype | None = None
        # A factory has no tensors, only a device to make one on.
        self.device = (
            self.arguments[0].view.storage.device
            if self.arguments
            else storage.index_of(self.named["device"])
        )

    def spans(self, written: bool) -> list[Span]:
        return [
            span
            for argument in self.arguments
            if argument.written is written
            for span in argument.view.spans()
        ]

    def misplaced(self) -> tuple[str, torch.Tensor] | None:
        """The first tensor that hardware would refuse for being on another device than the rest."""
        home = storage.device(self.device)
        for name, tensor in self.operator.tensors(self.args, self.options):
            if tensor.device != home and not (
                tensor.is_cpu and name not in self.writes and self.operator.takes_from_host(name, tensor)
            ):
                return name, tensor
        return None

    def check_devices(self) -> None:
        """Raise the errors that hardware gives for tensors or a generator on the wrong device."""
        home, problem = storage.device(self.device), "Expected all tensors to be on the same device, but"
        if misplaced := self.misplaced():
            name, tensor = misplaced
            if self.operator.elementwise:
                raise RuntimeError(f"{problem} found at least two devices, {home} and {tensor.device}!")
            raise RuntimeError(
                f"{problem} got {name} is on {tensor.device}, different from other tensors on {home} "
                f"(when checking argument in method {self.operator.base})"
            )
        generator = self.named.get("generator")
        if generator is not None and (found := generators.original(generator).device.type) != home.type:
            raise RuntimeError(f"Expected a '{home.type}' device type for generator but found '{found}'")
