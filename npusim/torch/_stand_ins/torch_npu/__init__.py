"""npusim's stand-in for Huawei's `torch_npu`. It can be imported only where the device is spelt "npu"."""

import sys

import torch  # noqa: F401  (importing it installs the front end)

from npusim.torch._namespaces import npu

npu.fill(sys.modules[__name__])
