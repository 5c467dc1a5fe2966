"""The private behaviour of PyTorch that the backend stands on. A failure here says what a new version broke."""

import importlib.util
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npurt.support.errors import ConfigError
from tests.torch_ops.support import ones


def test_a_torch_that_lacks_a_name_gets_a_clear_message(monkeypatch):
    monkeypatch.delattr(torch._C._acc, "DeviceGuard")
    spec = importlib.util.find_spec("npusim.torch._compat.private")
    with pytest.raises(ConfigError, match=r"lacks torch._C._acc.DeviceGuard, which npusim needs"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize("spelling", ["cuda", "npu"])
def test_the_backend_takes_its_name_once(sim, spelling):
    from npusim.torch import _registration as registration

    tensor = torch.ones(1, device=f"{spelling}:1")
    assert (tensor.device.type, registration.spelling()) == (spelling, spelling)
    assert torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.PrivateUse1)
    registration.register(spelling)
    with pytest.raises(ConfigError, match="one extra backend"):
        registration.register({"cuda": "npu", "npu": "cuda"}[spelling])


def test_a_storages_python_object_lives_as_long_as_its_tensors():
    class Witness(list):
        def __del__(self):
            died.append(True)

    died, tensor = [], torch.ones(4)
    tensor.untyped_storage().witness = Witness()
    view = tensor[1:]
    del tensor
    assert not died
    del view
    assert died


def test_dlpack_gives_a_new_storage_at_the_same_address(sim):
    from npusim.torch._compat import private

    tensor = torch.ones(3, 2, device="cuda:1").t()
    twin = private.from_dlpack(private.to_dlpack(tensor))
    assert (twin.data_ptr(), twin.device, twin.stride()) == (tensor.data_ptr(), tensor.device, (1, 2))
    assert twin.untyped_storage() is not tensor.untyped_storage()


def test_plain_dispatch_hides_autocast_and_can_be_used_again(sim):
    from npusim.torch._compat import private

    guard, matrix = private.plain_dispatch(), torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        for _ in range(2):
            with guard:
                assert ((matrix @ matrix).dtype, (matrix @ matrix).requires_grad) == (torch.float32, False)
            assert (matrix @ matrix).dtype == torch.bfloat16


def test_nodes_are_numbered_in_order_and_leaves_last(sim):
    from npusim.torch._compat import private

    first = ones(1, requires_grad=True).sin()
    number = private.next_node_number()
    node = first.sin().grad_fn
    assert (private.node_number(node), private.next_node_number()) == (number, number + 1)
    assert private.node_number(first.grad_fn.next_functions[0][0]) == 2**64 - 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the count is found through glibc")
def test_a_threads_count_of_nodes_can_be_moved(sim):
    from npusim.torch._autograd import node_numbers
    from npusim.torch._compat import private

    def claimed():
        node_numbers.claim_range()
        return node_numbers.range_of(private.node_number(torch.ones(1, requires_grad=True).sin().grad_fn))

    with ThreadPoolExecutor(1) as pool:
        assert 0 < claimed() < pool.submit(claimed).result()


def test_the_engine_asks_the_guard_before_a_nodes_first_hook(sim):
    from npusim.torch._autograd import engine as autograd
    from npusim.torch._compat import private

    asked, ask = [], autograd.DeviceGuard.type_
    autograd.DeviceGuard.type_ = property(
        lambda guard: asked.append(private.running_node()) or ask.fget(guard)
    )
    result, at_hook = ones(1, requires_grad=True).sin(), []
    result.register_hook(lambda _: at_hook.append(asked[-1]))
    result.sum().backward()
    assert at_hook == [result.grad_fn]
