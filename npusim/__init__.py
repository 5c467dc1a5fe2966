"""Run accelerator code on a CPU and catch its stream-ordering bugs.

The public names are those of `npusim._api`, and the tools below. Each is imported when it is first used, so
that the command line and the pytest plugin start without numpy, and nothing loads PyTorch unasked.
"""

import importlib.util
from typing import TYPE_CHECKING

_TOOLS = {
    "explore": "npusim.exploring",
    "assert_finding": "npusim._testing",
    "assert_happens_before": "npusim._testing",
    "assert_may_overlap": "npusim._testing",
    "assert_never_blocks": "npusim._testing",
    "work": "npusim._testing",
    "fail_allocation": "npusim._testing.faults",
    "fail_submission": "npusim._testing.faults",
    "fail_task": "npusim._testing.faults",
}

if TYPE_CHECKING:
    from npusim._api import *  # noqa: F403
    from npusim._testing import assert_finding as assert_finding
    from npusim._testing import assert_happens_before as assert_happens_before
    from npusim._testing import assert_may_overlap as assert_may_overlap
    from npusim._testing import assert_never_blocks as assert_never_blocks
    from npusim._testing import work as work
    from npusim._testing.faults import fail_allocation as fail_allocation
    from npusim._testing.faults import fail_submission as fail_submission
    from npusim._testing.faults import fail_task as fail_task
    from npusim.exploring import explore as explore
else:

    def _load(module):
        from npurt import load

        return load(module)

    def __getattr__(name):
        if name == "__all__":
            return [each for each in __dir__() if not each.startswith("_")]
        if name.isidentifier() and not name.startswith("__"):
            if importlib.util.find_spec(f"npusim.{name}"):
                return _load(f"npusim.{name}")
            home = vars(_load(_TOOLS.get(name, "npusim._api")))
            if name in home:
                globals()[name] = home[name]
                return home[name]
        raise AttributeError(f"module 'npusim' has no attribute {name!r}")

    def __dir__():
        return [*vars(_load("npusim._api")), *_TOOLS]
