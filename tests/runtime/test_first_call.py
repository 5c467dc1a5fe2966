"""The runtime serves a program from its very first line."""

import subprocess
import sys


def output_of(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


ALLOCATES_AT_THE_TOP = """\
import npusim
from npurt import sites
with npusim.Simulation() as sim:
    allocation = sim.runtime.memory.allocate(16, 0)
    print(allocation.nbytes, sites.place(allocation.site).line, npusim.memory_allocated())
"""

STARTS_WITH_A_DIRECT_CALL = """\
import sys
from npurt import acl
address, code = acl.malloc(16)
print(code.name, [name for name in sys.modules if name.partition(".")[0] == "npusim"])

import npurt
runtime = npurt.current_runtime()
import npusim
x = npusim.arange(4, device="npu", dtype=npusim.int32)
npusim.synchronize()
y = npusim.empty_like(x)
for dst, src in ((address, x.data_ptr()), (y.data_ptr(), address)):
    print(acl.memcpy(dst, 16, src, 16, acl.MemcpyKind.DEVICE_TO_DEVICE).name)
print(y.tolist(), npusim.current_simulation().runtime is runtime, acl.free(address).name)
"""


def test_the_top_of_a_script_can_allocate():
    assert output_of(ALLOCATES_AT_THE_TOP) == "16 4 512\n"


def test_a_direct_call_needs_no_npusim_and_shares_its_simulation_with_it():
    lines = output_of(STARTS_WITH_A_DIRECT_CALL).splitlines()
    assert lines == ["SUCCESS []", "SUCCESS", "SUCCESS", "[0, 1, 2, 3] True SUCCESS"]
