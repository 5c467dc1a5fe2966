"""Small programs for the rules in which the two front ends could most easily part."""

from typing import NamedTuple

CUDA, ASCEND = ("cuda-h100",), ("ascend-910b",)
BOTH = CUDA + ASCEND


class Case(NamedTuple):
    kind: str
    profiles: tuple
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

CASES = [
    Case("assign a number to an element on a device", CUDA, [ON_DEVICE, "t[0] = 2.0"]),
    Case(
        "assign a CPU scalar to an element on a device",
        BOTH,
        [ON_DEVICE, "t[0] = xp.tensor(2.0)"],
    ),
    Case(
        "assign a pinned scalar to an element on a device",
        BOTH,
        [ON_DEVICE, PINNED, "t[0] = h[0]"],
    ),
    Case(
        "copy_ on the host, within one pinned tensor",
        BOTH,
        [PINNED, "h[1::2].copy_(h[1:3])"],
    ),
    Case(
        "in-place arithmetic with a tensor, within one pinned tensor",
        BOTH,
        [PINNED, "h[::2].add_(h[0])"],
    ),
    Case(
        "fill_ with a device scalar, within one device tensor",
        BOTH,
        [ON_DEVICE, "t.fill_(t[0])"],
    ),
    Case(
        "in-place arithmetic that may need a cast",
        BOTH,
        [
            PINNED,
            "h.copy_(xp.ones(4, device=dev0), non_blocking=True)",
            "xp.ones(4, dtype=xp.int32, device=dev0).mul_(h[0])",
        ],
    ),
    Case(
        "assign a device scalar to a slice on a device, within one device tensor",
        BOTH,
        [ON_DEVICE, "t[1:3] = t[2]"],
    ),
    Case(
        "assign a pinned scalar to a slice on the host, within one pinned tensor",
        BOTH,
        [PINNED, "h[1:3] = h[2]"],
    ),
    Case(
        "equal on a device",
        BOTH,
        [ON_DEVICE, "v = t.clone()", *FREED_IN_USE, "t.equal(v)"],
    ),
    Case(
        "assign a number to a slice on a device",
        ASCEND,
        [ON_DEVICE, *FREED_IN_USE, "t[1:3] = 2.0"],
    ),
    Case(
        "in-place arithmetic with a tensor, private format, within one device tensor",
        ASCEND,
        [PRIVATE, "t[::2].add_(t[0, 0])"],
    ),
    Case(
        "assign a number to a slice of one on a device",
        ASCEND,
        [ON_DEVICE, *FREED_IN_USE, "t[1:2] = 2.0"],
    ),
    Case(
        "assign a number to an element on a device",
        ASCEND,
        [ON_DEVICE, *FREED_IN_USE, "t[0] = 2.0"],
    ),
    Case(
        "in-place arithmetic with a pinned scalar, within one pinned tensor",
        BOTH,
        [PINNED, "h[::2].mul_(h[0])"],
    ),
    Case(
        "scalar_tensor on the host",
        BOTH,
        ["xp.scalar_tensor(2, pin_memory=pinned)"],
    ),
    Case("float8 comparison", BOTH, [FLOAT8, "f == f"]),
    Case("float8 fill_", ASCEND, [FLOAT8, "f.fill_(2)"]),
    Case("float8 zero_", ASCEND, [FLOAT8, "f.zero_()"]),
    Case("float8 zeros", ASCEND, [FLOAT8, "xp.zeros_like(f)"]),
    Case(
        "float8 assign to a slice",
        ASCEND,
        [FLOAT8, "f[1:3] = 2.0"],
    ),
    Case(
        "clone, private format",
        ASCEND,
        [PRIVATE, "result = t.clone()"],
    ),
]
