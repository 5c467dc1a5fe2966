"""Prints the seconds that a new process takes for some casts to float16, from two sources in turn.

`copy_kernels.py` runs it as `cold_copies.py npusim|torch MEBIBYTES COUNT`. The library's import and the making
of the tensors are not timed. The first copy is, and so is loading numba if the copies come to that.
"""

import importlib
import sys
import time


def seconds(library_name: str, mebibytes: int, count: int) -> float:
    library = importlib.import_module(library_name)
    simulated = library_name == "npusim"
    device = "npu" if simulated else "cpu"
    floats = (mebibytes << 20) // 4
    sources = [library.ones(floats, device=device) for _ in range(2)]
    target = library.ones(floats, dtype=library.float16, device=device)
    if simulated:
        library.synchronize()
    start = time.perf_counter()
    for turn in range(count):
        target.copy_(sources[turn % 2])
        if simulated:
            library.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(seconds(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
