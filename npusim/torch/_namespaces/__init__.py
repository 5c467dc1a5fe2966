"""What a program calls: `torch.cuda`, `torch.npu`, `torch.accelerator`, and their surroundings."""

import importlib

from npurt import prefer_profile
from npusim.torch import default_profile
from npusim.torch._compat import importing
from npusim.torch._namespaces import (
    accelerator,
    arrays,
    autocast,
    cuda,
    devices,
    factories,
    host_access,
    parallel,
    private,
    processes,
    random,
    tensors,
    unsimulated,
)


def install(spelling: str) -> None:
    """Patch torch, whose backend must already be registered under this spelling."""
    prefer_profile(default_profile(spelling))
    devices.accept(spelling)
    factories.install()
    tensors.install(spelling)
    host_access.install()
    arrays.install()
    private.wrap_truncated_normal(random.truncated_normal)
    autocast.install(spelling)
    accelerator.install()
    parallel.install()
    processes.install(spelling)
    unsimulated.install()
    importing.after_import("torch._dynamo", private.prepare_dynamo)
    if spelling == "cuda":
        cuda.install()
    else:
        cuda.hide()
        importlib.import_module("torch_npu")
