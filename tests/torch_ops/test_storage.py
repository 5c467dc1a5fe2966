import gc

import pytest
import torch

import npusim
from hardware import records
from tests.torch_ops.support import issued, ones, options


def test_a_block_is_freed_with_its_last_view_and_no_collector(sim):
    gc.disable()
    tensor = ones(1024)
    view = tensor[3:]
    # The first call of a signature is planned, and the second is not: neither may keep a tensor.
    for _ in range(2):
        (tensor * 2).sin().view(32, 32).max(0)
        torch.nn.functional.layer_norm(tensor, (1024,))[tensor > 0].abs()
        assert torch.cuda.memory_allocated() == 4096
    del tensor
    assert torch.cuda.memory_allocated() == 4096
    del view
    assert torch.cuda.memory_allocated() == 0


def test_a_saved_tensor_lives_until_backward(sim):
    gc.disable()
    weight = ones(1024, requires_grad=True)
    loss = weight.exp().sum()
    assert torch.cuda.memory_allocated() == 2 * 4096 + 512
    loss.backward()
    weight.grad = None
    assert torch.cuda.memory_allocated() == 4096 + 512


@options(schedule="lazy")
def test_a_queued_task_keeps_no_block(sim):
    result = ones(1024) * 2
    assert torch.cuda.memory_allocated() == 4096
    assert result.sum().item() == 2048


def test_views_launch_nothing_and_share_memory(sim):
    base, expected = torch.arange(24.0, device="cuda"), torch.arange(24.0)

    def view(tensor):
        return torch.view_as_real(torch.view_as_complex(tensor.view(4, 3, 2)).t()[1:]).unfold(1, 2, 2)

    with issued(sim) as tasks:
        viewed = view(base)
    assert not tasks
    viewed.neg_()
    view(expected).neg_()
    assert viewed.stride() == view(expected).stride()
    assert torch.equal(base.cpu(), expected)
    with pytest.raises(RuntimeError, match="out of bounds"):
        base.as_strided((5, 5), (5, 1))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex32, torch.uint16])
def test_a_new_tensor_has_the_layout_asked_for(sim, dtype):
    for shape, strides in [((3, 1, 2), (2, 77, 1)), ((2, 0), (1, 1)), ((), ()), ((2, 2), (0, 5))]:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cuda:1")
        reference = torch.empty_strided(shape, strides, dtype=dtype)
        assert type(tensor) is torch.Tensor
        assert (tensor.shape, tensor.stride(), tensor.dtype) == (shape, strides, dtype)
        assert tensor.device == torch.device("cuda:1")
        assert tensor.untyped_storage().nbytes() == reference.untyped_storage().nbytes()


def test_resize_keeps_values_and_views_follow(sim):
    tensor = torch.arange(4.0, device="cuda")
    view = tensor[1:3]
    tensor.resize_(1000)
    tensor[2] = 9
    assert view.tolist() == [1, 9]
    assert torch.cuda.memory_allocated() == 4096
    assert torch.add(view, 1, out=torch.empty(0, device="cuda")).tolist() == [2, 10]


def test_a_storage_can_be_emptied_and_refilled(sim):
    tensor = ones(256)
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="out of bounds"):
        tensor + 1
    tensor.untyped_storage().resize_(1024)
    assert tensor.fill_(2).sum().item() == 512


def test_storages_made_by_hand(sim):
    held = torch.UntypedStorage([1, 2, 3, 4], device="cuda")
    tensor = torch.empty(0, dtype=torch.uint8, device="cuda")
    assert tensor.set_(held.clone()).tolist() == [1, 2, 3, 4]
    assert tensor.set_(held[1:3]).tolist() == [2, 3]
    assert tensor.set_(held.new(), 0, (600,)).untyped_storage().nbytes() == 600
    assert tensor.set_().numel() == 0
    with pytest.raises(RuntimeError, match="devices must match"):
        tensor.set_(torch.UntypedStorage(4))


def test_moving_a_module_keeps_its_parameters_tied(sim):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
    weight = model[1].weight = model[0].weight
    for device in ("cuda:0", "cuda:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device == torch.device(device)


@options(schedule="lazy")
def test_a_tensor_follows_the_simulation_that_uses_it(sim):
    tensor = ones(8) * 2
    view = tensor[2:]
    for _ in range(2):
        with npusim.Simulation(schedule="lazy"):
            ones(8)  # a freed block that is still to be written, which the tensor must not be given
            with torch.cuda.stream(torch.cuda.Stream()):
                view += 1
    assert tensor.tolist() == [2, 2, *[4] * 6]
    del tensor, view
    assert torch.cuda.memory_allocated() == 0


@options(memory=4 << 20)
def test_running_out_of_memory_is_torchs_error_and_harmless(sim):
    tensor = ones(1024)
    with pytest.raises(torch.OutOfMemoryError):
        torch.outer(tensor, ones(4096))
    assert tensor.sum().item() == 1024


@pytest.mark.parametrize("spelling", ["npu"])
def test_operators_work_on_private_formats(sim, spelling):
    import torch_npu

    values = torch.randn(5, 19)
    packed = torch_npu.npu_format_cast(values.npu(), 29)
    packed[1:].mul_(2)
    values[1:].mul_(2)
    assert packed.add_(1) is packed
    assert torch_npu.get_npu_format(packed) == 29
    torch.testing.assert_close((packed @ packed.t()).cpu(), (values + 1) @ (values + 1).t())


SORTS = {name: size for name, size in records.read("limits")["results"].items() if " of sort" in name}


@pytest.mark.parametrize("name", SORTS)
def test_a_sort_takes_the_scratch_memory_that_it_took_on_a_gpu(sim, name):
    *_, rows, _, length, dtype = name.split()
    with npusim.Simulation(profile="cuda-h100", data=False):
        values = ones((int(rows), int(length)), dtype=getattr(torch, dtype.removeprefix("torch.")))
        torch.cuda.reset_peak_memory_stats()
        kept = values.sort()
        stats = torch.cuda.memory_stats()
    scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    # npusim leaves out cub's tables.
    assert 0 <= SORTS[name] - scratch <= max(35_000, 0.011 * scratch), kept.values.shape
