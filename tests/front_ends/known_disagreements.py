"""The kinds of step that the random programs leave out, because the simulator is known to get them wrong.

Each entry has a program that shows the fault, and a strict xfail test. Delete the entry with the fault.
"""

from typing import NamedTuple

CUDA, ASCEND = ("cuda-h100",), ("ascend-910b",)
BOTH = CUDA + ASCEND


class Known(NamedTuple):
    kind: str
    profiles: tuple
    reason: str
    lines: list


ON_DEVICE = "t = xp.ones(4, device=dev0)"
PINNED = "h = xp.ones(4, pin_memory=pinned)"
PRIVATE = "t = npu.npu_format_cast(xp.ones(4, 4, device=dev0), 29)"
FLOAT8 = "f = xp.ones(4).to(xp.float8_e5m2fnuz).to(dev0)"
# After these lines, a write to any new block of device 0 is a reuse after free.
FREED_IN_USE = [
    "u = xp.ones(4, device=dev0)",
    "api.synchronize(0)",
    "with api.stream(s[0][1]): u.zero_()",
    "del u",
]
ONLY_PYTORCH_ALLOCATES = "only PyTorch puts the number in a block of the device"
ONLY_NATIVE_REFUSES_OVERLAP = "only the native API refuses the overlap"
ONLY_PYTORCH_WAITS = "the host waits only in PyTorch"
ONLY_NATIVE_REFUSES = "only the native API refuses the dtype"
ONLY_NATIVE_OVERLAP = "only the native API reports the overlap"

KNOWN = [
    Known("assign a number to an element on a device", CUDA, ONLY_PYTORCH_WAITS, [ON_DEVICE, "t[0] = 2.0"]),
    Known(
        "assign a CPU scalar to an element on a device",
        BOTH,
        ONLY_PYTORCH_WAITS,
        [ON_DEVICE, "t[0] = xp.tensor(2.0)"],
    ),
    Known(
        "assign a pinned scalar to an element on a device",
        BOTH,
        ONLY_PYTORCH_WAITS,
        [ON_DEVICE, PINNED, "t[0] = h[0]"],
    ),
    Known(
        "copy_ on the host, within one pinned tensor",
        BOTH,
        ONLY_NATIVE_OVERLAP,
        [PINNED, "h[1::2].copy_(h[1:3])"],
    ),
    Known(
        "in-place arithmetic with a tensor, within one pinned tensor",
        BOTH,
        ONLY_NATIVE_OVERLAP,
        [PINNED, "h[::2].add_(h[0])"],
    ),
    Known(
        "fill_ with a device scalar, within one device tensor",
        BOTH,
        "both front ends refuse what PyTorch takes",
        [ON_DEVICE, "t.fill_(t[0])"],
    ),
    Known(
        "in-place arithmetic that may need a cast",
        BOTH,
        "PyTorch reports a race for a call that it refuses",
        [
            PINNED,
            "h.copy_(xp.ones(4, device=dev0), non_blocking=True)",
            "xp.ones(4, dtype=xp.int32, device=dev0).mul_(h[0])",
        ],
    ),
    Known(
        "assign a device scalar to a slice on a device, within one device tensor",
        BOTH,
        ONLY_NATIVE_REFUSES_OVERLAP,
        [ON_DEVICE, "t[1:3] = t[2]"],
    ),
    Known(
        "assign a pinned scalar to a slice on the host, within one pinned tensor",
        BOTH,
        ONLY_NATIVE_REFUSES_OVERLAP,
        [PINNED, "h[1:3] = h[2]"],
    ),
    Known(
        "equal on a device",
        BOTH,
        "only the native equal takes a block from the allocator",
        [ON_DEVICE, *FREED_IN_USE, "t.equal(t)"],
    ),
    Known(
        "assign a number to a slice on a device",
        ASCEND,
        ONLY_PYTORCH_ALLOCATES,
        [ON_DEVICE, *FREED_IN_USE, "t[1:3] = 2.0"],
    ),
    Known(
        "in-place arithmetic with a tensor, private format, within one device tensor",
        ASCEND,
        ONLY_NATIVE_OVERLAP,
        [PRIVATE, "t[::2].add_(t[0, 0])"],
    ),
    Known(
        "assign a number to a slice of one on a device",
        ASCEND,
        ONLY_PYTORCH_ALLOCATES,
        [ON_DEVICE, *FREED_IN_USE, "t[1:2] = 2.0"],
    ),
    Known(
        "assign a number to an element on a device",
        ASCEND,
        ONLY_PYTORCH_ALLOCATES,
        [ON_DEVICE, *FREED_IN_USE, "t[0] = 2.0"],
    ),
    Known(
        "in-place arithmetic with a pinned scalar, within one pinned tensor",
        BOTH,
        ONLY_NATIVE_OVERLAP,
        [PINNED, "h[::2].mul_(h[0])"],
    ),
    Known(
        "copy_ on a device, private format, within one device tensor",
        ASCEND,
        "neither front end reports the overlap",
        [PRIVATE, "t.copy_(t.t())"],
    ),
    Known(
        "scalar_tensor on the host",
        BOTH,
        "the native scalar_tensor has no pin_memory",
        ["xp.scalar_tensor(2, pin_memory=pinned)"],
    ),
    Known("float8 comparison", BOTH, "the native API cannot compare float8", [FLOAT8, "f == f"]),
    Known("float8 fill_", ASCEND, ONLY_NATIVE_REFUSES, [FLOAT8, "f.fill_(2)"]),
    Known("float8 zero_", ASCEND, ONLY_NATIVE_REFUSES, [FLOAT8, "f.zero_()"]),
    Known("float8 zeros", ASCEND, ONLY_NATIVE_REFUSES, [FLOAT8, "xp.zeros_like(f)"]),
    Known(
        "float8 assign to a slice",
        ASCEND,
        "PyTorch issues a kernel on the dtype before it refuses",
        [FLOAT8, "f[1:3] = 2.0"],
    ),
    Known(
        "clone, private format",
        ASCEND,
        "the clone keeps its format only in the native API",
        [PRIVATE, "result = t.clone()"],
    ),
]


def switched_off(profile):
    return {known.kind for known in KNOWN if profile in known.profiles}
