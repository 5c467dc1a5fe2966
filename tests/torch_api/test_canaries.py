"""What the patches assume of PyTorch's private parts. A failure here names the assumption that broke."""

import inspect

import torch
from torch.utils.data import DataLoader

from tests.torch_api.support import only_cuda


def test_torch_itself_does_not_use_the_watch_key():
    assert not torch._C._dispatch_get_registrations_for_dispatch_key("TESTING_ONLY_GenericWrapper")


@only_cuda
def test_the_watch_key_travels_with_the_memory(spelling):
    from npusim.torch._backend import pinned

    host, parameter = pinned.empty((4,), (1,), torch.float32), torch.nn.Parameter(torch.ones(1))
    parameter.data = host
    assert all(map(pinned.is_watched, [host[1:], host.view(torch.int32), host.data, parameter]))
    parameter.data = torch.ones(1)
    assert not any(map(pinned.is_watched, [host.clone(), torch.empty_like(host), parameter]))


def test_cpp_reads_the_ids_of_our_streams(spelling, api):
    stream = api.Stream(1)
    for name in ("stream_id", "device_index", "device"):
        assert getattr(torch._C.Stream, name).__get__(stream) == getattr(stream, name)


def test_pin_memory_is_made_of_the_two_operators_that_we_replace():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::pin_memory", "CompositeImplicitAutograd")
    assert {"aten::_pin_memory", "aten::is_pinned"} <= set(torch._C._dispatch_get_all_op_names())


@only_cuda
def test_we_replace_every_binding_of_torch_accelerator_that_holds_state(spelling):
    builtin = {
        name
        for name, value in vars(torch._C).items()
        if name.startswith("_accelerator_") and inspect.isbuiltin(value)
    }
    assert {name for name in builtin if "_hooks_" not in name} == {
        "_accelerator_getAccelerator",
        "_accelerator_getAllocatorSettings",
    }


@only_cuda
def test_a_loader_starts_no_pinning_thread(spelling):
    batches = iter(DataLoader([torch.ones(1)], num_workers=1, pin_memory=True))
    assert not hasattr(batches, "_pin_memory_thread") and next(batches).is_pinned()


@only_cuda
def test_every_factory_that_the_default_device_reaches_is_wrapped_or_sparse(spelling):
    originals = torch.utils._device._device_constructors()
    unwrapped = {
        each.__name__ for each in originals if inspect.isbuiltin(getattr(torch, each.__name__, None))
    }
    assert all("sparse" in name or "quantized" in name for name in unwrapped), unwrapped
