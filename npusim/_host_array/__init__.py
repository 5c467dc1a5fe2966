"""The array that `.numpy()` returns for pinned memory: it tells the checker which bytes the host touches.

Taking the array, or a view of it, is not an access. Whatever computes a new array returns a plain one.

numpy has no protocol for `np.array(a)`, `other[:] = a`, `np.asarray(a)` or buffers. `coercion` notices the
first three all the same, and `lookahead` tells from the caller's source whether they read. A plain view that is
kept for later is out of sight: a read through it gets stale values but is not reported, and a write is left to
the runtime's backstop for exposed memory.
"""

from npusim._host_array.array import HostArray, converted, watch

__all__ = ["HostArray", "converted", "watch"]
