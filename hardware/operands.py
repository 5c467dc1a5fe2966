"""What the names in `calls.py` stand for. Each call gets its own tensors, and only those that it names."""

from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

# A name's source may use the names before it.
_SOURCES = {
    "x_cpu": "torch.tensor([0.2, 0.4, 0.6, 0.8])",
    "x_pinned": "x_cpu.pin_memory()",
    "x": "x_cpu.cuda()",
    "x2": "x.flip(0)",
    "y_cpu": "torch.tensor(0.5)",
    "y": "y_cpu.cuda()",
    "i0": "torch.tensor(1).cuda()",
    "mask_cpu": "torch.tensor([True, False, True, False])",
    "mask": "mask_cpu.cuda()",
    "ind_cpu": "torch.arange(3)",
    "ind_pinned": "ind_cpu.pin_memory()",
    "ind": "ind_cpu.cuda()",
    "order": "torch.arange(4).cuda()",
    "rep": "torch.full((4,), 2).cuda()",
    "m_pinned": "torch.ones(4, 4).pin_memory()",
    "m": "ramp(16).view(4, 4) / 16 + 0.1",
    "spd": "(torch.eye(4) + 0.1).cuda()",
    "spd_batch": "spd.repeat(8, 1, 1)",
    "spd_large": "(torch.eye(128) + 0.1).cuda()",
    "rows": "torch.ones(32, 16).cuda()",
    "groups": "torch.ones(2, 16, 16).cuda()",
    "offs": "torch.tensor([16, 32], dtype=torch.int32).cuda()",
    "on": "torch.ones(1, dtype=torch.long).cuda()",
    "log_probs": "torch.ones(5, 1, 4).log_softmax(2).cuda()",
    "w": "m.clone().requires_grad_()",
    "adam": "torch.optim.Adam([w])",
    "adam_fused": "torch.optim.Adam([w], fused=True)",
    "adam_capturable": "torch.optim.Adam([w], capturable=True)",
    "sgd_fused": "torch.optim.SGD([w], fused=True)",
    "scaler": "torch.amp.GradScaler()",
    "kept": "[]",
}


def ramp(length: int) -> torch.Tensor:
    return torch.arange(float(length), device="cuda")


def kibibytes(count: int) -> torch.Tensor:
    """Pageable memory."""
    return torch.zeros(count * 1024, dtype=torch.uint8)


def quantiser(channels: int) -> list[torch.Tensor]:
    """The running minimum and maximum, the scale and the zero point."""
    floats = [torch.full((channels,), value, device="cuda") for value in (0.0, 1.0, 1.0)]
    return [*floats, torch.zeros(channels, dtype=torch.int32, device="cuda")]


def namespace_for(*sources: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}
    namespace |= {each.__name__: each for each in (ramp, kibibytes, quantiser, pack_padded_sequence)}
    for source in sources:
        _define_names(source, namespace)
    return namespace


def _define_names(source: str, namespace: dict[str, Any]) -> None:
    for name in compile(source, "<call>", "exec").co_names:
        if name in _SOURCES and name not in namespace:
            _define_names(_SOURCES[name], namespace)
            namespace[name] = eval(_SOURCES[name], namespace)
