"""`torch.cuda.random` and `torch.npu.random`, over each device's default generator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from npurt import MAX_DEVICES, WaitCause, current_runtime
from npusim import _patches
from npusim.torch._backend.generators import DeviceGenerator, default_generator
from npusim.torch._namespaces import devices


class _DefaultGenerators(Sequence[DeviceGenerator]):
    def __len__(self) -> int:
        return devices.device_count()

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(default_generator, range(len(self))))[index]


default_generators = _DefaultGenerators()


def generator(device: Any = None) -> DeviceGenerator:
    return default_generator(devices.index(device))


def get_rng_state(device: Any = None) -> torch.Tensor:
    return generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [each.get_state() for each in default_generators]


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device that a simulation may have, since the seed must hold in one that begins later."""
    for index in range(MAX_DEVICES):
        default_generator(index).manual_seed(int(seed))


def seed() -> None:
    generator().seed()


def seed_all() -> None:
    manual_seed_all(generator().seed())


def initial_seed() -> int:
    return generator().initial_seed()


def install() -> None:
    _patches.wrap("torch.nn.init._no_grad_trunc_normal_")(_truncated_normal)


def _truncated_normal(
    original: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """torch draws again until no value is out of bounds. Without data that cannot be tested, so this draws once."""
    runtime = current_runtime()
    if runtime.data or not devices.is_ours(tensor.device):
        return original(tensor, *args, **kwargs)
    with torch.no_grad():
        tensor.normal_(generator=kwargs.get("generator"))
    runtime.waits.synchronize_stream(
        runtime.host.current_stream(tensor.get_device()), WaitCause("trunc_normal_")
    )
    return tensor
