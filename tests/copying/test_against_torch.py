"""Random copies give the bytes, shapes, strides and refusals of PyTorch on the CPU."""

import random

import numpy as np
import pytest
import torch

import npusim
from tests.copying.support import ASCEND, CUDA, SCHEDULES, kinds, placed, settle

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex", "ignore:ComplexHalf")

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex32", "complex64", "complex128"),
]
FORMATS = ["preserve_format", "preserve_format", "contiguous_format", "channels_last", "channels_last_3d"]
PLACES = ["pageable", "pinned", "npu:0", "npu:0", "npu:1"]


def twins(rng, shape, dtype, where):
    """Equal tensors, ours and PyTorch's, of values that every cast defines."""
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    numbers = torch.rand(shape, generator=generator, dtype=torch.complex128) * 100
    theirs = (numbers if "complex" in dtype else numbers.real.round(decimals=1)).to(getattr(torch, dtype))
    theirs = theirs.clone(memory_format=torch.contiguous_format)
    raw = torch.empty(0, dtype=torch.uint8).set_(theirs.untyped_storage()).numpy()
    ours = placed(np.append(raw, np.zeros(16, np.uint8)), where).view(getattr(npusim, dtype))
    return ours.as_strided(theirs.shape, theirs.stride()), theirs


def random_view(rng, tensor):
    """A function that takes a view of tensors shaped like this one."""
    rank = tensor.dim()
    if not rank:
        return lambda x: x[None]
    dim, order = rng.randrange(rank), rng.sample(range(rank), rank)
    size = tensor.shape[dim]
    cut = (*[slice(None)] * dim, slice(rng.randrange(2), rng.choice([None, None, -1]), rng.choice([1, 1, 2])))
    wide = [3 if each == 1 and rng.random() < 0.5 else each for each in tensor.shape]
    views = [
        lambda x: x.permute(order),
        lambda x: x.permute(order),
        lambda x: x[cut],
        lambda x: x[cut],
        lambda x: x.unsqueeze(dim),
        lambda x: x.expand(wide),
        lambda x: x.conj(),
    ]
    if size:
        views.append(lambda x: x.select(dim, size - 1))
    if tensor.is_complex():
        views.append(lambda x: x.conj().imag)
    return rng.choice(views)


def viewed(rng, ours, theirs):
    for _ in range(rng.randrange(4)):
        view = random_view(rng, theirs)
        ours, theirs = view(ours), view(theirs)
    return ours, theirs


def random_shape(rng):
    return tuple(rng.choices([0, 1, 2, 3, 5], [1, 10, 15, 15, 8], k=rng.choice([0, 1, 2, 3, 4, 4, 5])))


def random_operand(rng, dtype):
    """A random view whose values stay within every dtype's range, or else within `dtype`'s."""
    while True:
        ours, theirs = viewed(rng, *twins(rng, random_shape(rng), rng.choice(DTYPES), rng.choice(PLACES)))
        if not (theirs.is_neg() and ("int" in dtype or dtype == "bool")):
            return ours, theirs


def destination_for(rng, shape, dtype):
    """A whole tensor, and a strided view of it to which `shape` usually broadcasts."""
    shape = [rng.choice([size, size, 2]) if size == 1 or rng.random() < 0.02 else size for size in shape]
    shape = [2] * (rng.random() < 0.2) + shape
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = rng.choices([1, 2], [6, 1], k=len(shape))
    wholes = twins(rng, [shape[dim] * steps[dim] for dim in order], dtype, rng.choice(PLACES))
    cut = tuple(slice(None, None, step) for step in steps)
    conj = rng.random() < 0.2
    views = [whole.permute(np.argsort(order).astype(int).tolist())[cut] for whole in wholes]
    return wholes, [view.conj() if conj else view for view in views]


def raw_bytes(tensor):
    flat = tensor.cpu().resolve_conj().resolve_neg().clone().reshape(-1)
    flat = flat.as_strided(flat.shape, (1,))
    return flat.view((torch if isinstance(tensor, torch.Tensor) else npusim).uint8).tolist()


def both(ours, theirs):
    """Run two calls, which must refuse alike. Returns their results, or None if they refused."""
    try:
        want = theirs()
    except RuntimeError as error:
        with pytest.raises(RuntimeError) as refusal:
            ours()
        assert str(refusal.value) == str(error).replace("neg_cpu", "neg")
        return None
    return ours(), want


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("profile", [CUDA, ASCEND])
def test_copy(profile, schedule):
    rng = random.Random(f"{profile} {schedule}")
    with npusim.Simulation(profile=profile, schedule=schedule, devices=2) as sim:
        for _ in range(250):
            check_copy(rng, sim, profile)
        assert set(kinds(sim)) <= {"hidden-sync"}


def check_copy(rng, sim, profile):
    dtype = rng.choice(DTYPES)
    src, their_src = random_operand(rng, dtype)
    if rng.random() < 0.4:
        dtype = str(their_src.dtype).removeprefix("torch.")
    wholes, (dst, their_dst) = destination_for(rng, their_src.shape, dtype)
    if profile == ASCEND and not their_dst.numel():
        return
    if their_src.is_neg() and their_dst.is_complex():
        # The sign of the zero imaginary part depends on whether PyTorch's loop is vectorised.
        src, their_src = src.resolve_neg(), their_src.resolve_neg()
    non_blocking = rng.random() < 0.5
    if not both(lambda: dst.copy_(src, non_blocking=non_blocking), lambda: their_dst.copy_(their_src)):
        return
    settle(sim)
    assert raw_bytes(wholes[0]) == raw_bytes(wholes[1]), (dst.layout, src.layout, dst.device, src.device)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_to_and_clone(schedule):
    rng = random.Random(schedule)
    with npusim.Simulation(profile=CUDA, schedule=schedule, devices=2) as sim:
        for _ in range(300):
            check_to(rng, sim)
        assert set(kinds(sim)) <= {"hidden-sync"}


def check_to(rng, sim):
    dtype, format = rng.choice(DTYPES), rng.choice(FORMATS)
    src, their_src = random_operand(rng, dtype)
    if rng.random() < 0.4:
        dtype = str(their_src.dtype).removeprefix("torch.")
    device, non_blocking = rng.choice(["cpu", "npu:0", "npu:1"]), rng.random() < 0.5
    moves = device != str(src.device)

    def to(library, tensor, device, copy):
        memory_format = getattr(library, format)
        return tensor.to(device, getattr(library, dtype), non_blocking, copy, memory_format=memory_format)

    for results in (
        both(lambda: to(npusim, src, device, False), lambda: to(torch, their_src, "cpu", moves)),
        both(
            lambda: src.clone(memory_format=getattr(npusim, format)),
            lambda: their_src.clone(memory_format=getattr(torch, format)),
        ),
    ):
        if results:
            ours, theirs = results
            settle(sim)
            assert (tuple(ours.shape), ours.stride()) == (theirs.shape, theirs.stride()), (src.layout, format)
            assert (ours is src) == (theirs is their_src)
            assert raw_bytes(ours) == raw_bytes(theirs)


@pytest.mark.parametrize("where", ["pageable", "npu"])
def test_copies_within_one_storage_are_refused_or_reported_or_right(where):
    rng, seen = random.Random(where), set()
    for _ in range(500):
        shape = rng.choices([1, 2, 3], k=rng.randrange(1, 4))
        geometries = [
            (shape, rng.choices([0, 1, 1, 2, 3, 3, 6, 9], k=len(shape)), rng.randrange(8)) for _ in "ab"
        ]
        written, read = (torch.arange(64).as_strided(*each).flatten().tolist() for each in geometries)
        with npusim.Simulation(profile=CUDA, on_finding="collect") as sim:
            wholes = twins(rng, (64,), "float32", where)
            ours, theirs = ([whole.as_strided(*each) for each in geometries] for whole in wholes)
            if both(lambda: ours[0].copy_(ours[1]), lambda: theirs[0].copy_(theirs[1])) is None:  # noqa: B023
                seen.add("refused")
            elif kinds(sim):
                seen.add("reported")
                assert len(set(written)) < len(written) or (set(written) & set(read) and written != read)
            else:
                seen.add("right")
                # An element that is both read and written must be written from itself.
                changed = {target for target, source in zip(written, read, strict=True) if target != source}
                assert written == read or (len(set(written)) == len(written) and not changed & set(read))
                assert raw_bytes(wholes[0]) == raw_bytes(wholes[1])
    assert len(seen) == 3
