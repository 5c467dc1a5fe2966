"""Importing this module makes a program written for `torch.cuda` use the NPU."""

from npusim.torch._namespaces import npu

npu.take_over_cuda()
