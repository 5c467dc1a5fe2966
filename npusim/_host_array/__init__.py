"""The array that `.numpy()` returns for pinned memory: it tells the checker which bytes the host touches.

Taking the array, or a view of it, is not an access. Whatever computes a new array returns a plain one.

numpy has no protocol for `np.array(a)`, `other[:] = a`, plain views or buffers. The runtime sees those, since it
guards the pages under such an array: see Note [Guarded pages]. The hooks here are quicker than a guard, know a
whole operation's bytes and name, and work on every system.
"""

from npusim._host_array import crash_handlers
from npusim._host_array.array import HostArray, watch

__all__ = ["HostArray", "crash_handlers", "watch"]

crash_handlers.stay_ahead_of("faulthandler.enable")
crash_handlers.stay_ahead_of("faulthandler.disable")
