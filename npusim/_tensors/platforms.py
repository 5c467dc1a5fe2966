"""What a platform's operators do differently, whichever front end calls them."""

from __future__ import annotations

from collections.abc import Iterable

from npurt import Profile
from npusim._layout import dtypes
from npusim.acl_dtypes import to_acl


def check_dtypes(profile: Profile, used: Iterable[dtypes.dtype]) -> None:
    """Raise for a dtype that none of the device's operators take. A plain transfer takes any."""
    if profile.copy.needs_acl_dtypes:
        for dtype in used:
            to_acl(dtype)


def assigns_numbers_from_host(profile: Profile) -> bool:
    """Where PyTorch puts the number in `x[index] = 1.0`: in a CPU tensor for CUDA, and else on the device.

    A CPU tensor fills a slice with no wait, but reaches a single element by a blocking copy.
    """
    return profile.platform == "cuda"
