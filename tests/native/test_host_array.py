"""The array of a pinned tensor reports exactly the elements that each use of it reads and writes."""

import copy
import io
import pickle

import numpy as np
import pytest

import npusim
from npusim._host_array import HostArray

SHAPE = (3, 4)
NUMBERS = np.arange(12).reshape(SHAPE)
MASK = NUMBERS % 5 == 0
NAMES = {"np": np, "copy": copy, "io": io, "pickle": pickle, "MASK": MASK}

# Statements on the array `a`, with the elements read and written as expressions in the numbered array `n`.
USES = [
    *(
        (f"r = {view}", "[]", "[]")
        for view in """
        a[1:]; a.T; a.reshape(2, 6); a.ravel(); a.view(np.uint8); a.real; a.astype(a.dtype, copy=False)
        np.asarray(a); np.flip(a); np.split(a, 2, axis=1); np.broadcast_to(a, (2, 3, 4)); np.diag(a); list(a)
        a[1, 2, ...]; a.flat; a[[]]; len(a), a.shape, a.nbytes; np.zeros_like(a); np.shape(a); a[:0].sum()
        np.shares_memory(a, a); np.moveaxis(a, 0, 1); a.conj()
        np.lib.stride_tricks.sliding_window_view(a, 2, 0, subok=True)
        """.replace("\n", ";").split(";")
        if view.strip()
    ),
    *(
        (f"r = {read}", "n", "[]")
        for read in """
        a + 1; 1 < a; -a; a @ a.T; a.sum(); a.max(0); a.argsort(); a.nonzero(); a.cumsum(); a.round(); a.std()
        a.tolist(); a.tobytes(); bytes(a); a.copy(); a.flatten(); a.astype(int); a.T.reshape(12); a.T.ravel()
        a.byteswap(); a.dot(a.T); a.clip(1, 2); repr(a); str(a); f'{a}'; 3 in a; list(a.flat)
        np.array(a.flat)
        copy.copy(a); copy.deepcopy(a); pickle.dumps(a); np.save(io.BytesIO(), a); np.array(a, subok=True)
        np.copy(a); np.mean(a); np.sort(a); np.unique(a); np.concatenate([a, a]); np.where(MASK, a, 0)
        np.array_equal(a, 1); np.linalg.norm(a); np.einsum('ij->', a); np.add.reduce(a); np.asanyarray(a, int)
        np.testing.assert_array_equal(a, a); np.copyto(np.empty((3, 4)), a); np.block([[a], [a]])
        a.flat == 1
        """.replace("\n", ";").split(";")
        if read.strip()
    ),
    ("r = np.full_like(a, a[1])", "n[1]", "[]"),
    ("r = a[1, 2]", "n[1, 2]", "[]"),
    ("r = a[-1][0]", "n[-1, 0]", "[]"),
    ("r = a.item(5)", "5", "[]"),
    ("r = float(a[1, 2, ...])", "n[1, 2]", "[]"),
    ("r = bool(a[:1, :1])", "0", "[]"),
    ("r = a.T[::-2].sum()", "n.T[::-2]", "[]"),
    ("r = sum(a[1])", "n[1]", "[]"),
    ("r = next(iter(a[2]))", "8", "[]"),
    ("r = a.view(np.uint8)[1, 7]", "5", "[]"),
    ("r = np.diag(a).sum()", "np.diag(n)", "[]"),
    ("r = np.split(a, 2, axis=1)[1].tolist()", "n[:, 2:]", "[]"),
    ("r = a[[2, 0], 1:3]", "n[[2, 0], 1:3]", "[]"),
    ("r = a[MASK]", "n[MASK]", "[]"),
    ("r = a[0][a[2] > 9]", "[2, 3, 8, 9, 10, 11]", "[]"),
    ("r = a.take([1, 7])", "[1, 7]", "[]"),
    ("r = np.take(a, [3], axis=1)", "n[:, 3]", "[]"),
    ("r = a.T.flat[1:3]", "[4, 8]", "[]"),
    ("r = np.sum(a[1], where=MASK[1])", "5", "[]"),
    ("r = a.sum(where=MASK)", "n[MASK]", "[]"),
    ("with np.printoptions(threshold=2, edgeitems=1): r = str(a)", "[0, 3, 8, 11]", "[]"),
    ("a[1, 2] = -1", "[]", "6"),
    ("a[:, ::2] = -1", "[]", "n[:, ::2]"),
    ("a[0] = a[2]", "n[2]", "n[0]"),
    ("a[MASK] = -1", "[]", "n[MASK]"),
    ("a[[0, 2], [1, 3]] = a[1, :2]", "[4, 5]", "[1, 11]"),
    ("a[1] += 1", "[]", "n[1]"),
    ("a.T[1].fill(-1)", "[]", "n[:, 1]"),
    ("a[2, ::-1].sort()", "[]", "n[2]"),
    ("a[1].byteswap(True)", "[]", "n[1]"),
    ("a[1].real = -1", "[]", "n[1]"),
    ("a[2].flat = -1", "[]", "n[2]"),
    ("a.flat[[3, 4]] = -1", "[]", "[3, 4]"),
    ("a.put([0, 1], [0, 1])", "[]", "[0, 1]"),
    ("np.putmask(a, MASK, np.nan)", "[]", "n[MASK]"),
    ("np.fill_diagonal(a, 0)", "[]", "np.diag(n)"),
    ("np.copyto(a[0], a[1])", "n[1]", "n[0]"),
    ("np.copyto(dst=a, src=1, where=MASK)", "[]", "n[MASK]"),
    ("np.add(a[0], a[1], out=a[2])", "n[:2]", "n[2]"),
    ("np.negative(a[0], a[1], where=MASK[1])", "1", "5"),
    ("np.add.at(a, (0, [1, 1]), 1)", "[]", "1"),
    ("a[:2].sum(0, None, a[2])", "n[:2]", "n[2]"),
    ("np.cumsum(a[0], 0, None, a[1])", "n[0]", "n[1]"),
    ("np.take(a[0], [1, 2], 0, a[1, :2])", "[1, 2]", "[4, 5]"),
    ("np.concatenate([a[0, :2], a[1, :2]], out=a[2])", "n[:2, :2]", "n[2]"),
    ("np.nan_to_num(a[0], copy=False)", "[]", "n[0]"),
]


def numbered():
    pinned = npusim.tensor(NUMBERS, dtype=npusim.float32, pin_memory=True)
    return pinned, pinned.numpy()


def racing_elements(statement, device_writes):
    """Run a statement once for each element while a task uses that element, and tell which runs race."""
    pinned, array = numbered()
    found = set()
    for index, element in enumerate(pinned.view(-1)):
        npusim.launch(lambda values: None, *([[], [element]] if device_writes else [[element]]))
        try:
            exec(statement, NAMES | {"a": array})
        except npusim.RaceError:
            found.add(index)
        npusim.synchronize()
        array[...] = NUMBERS
    return found


@pytest.mark.parametrize(
    ("statement", "reads", "writes"), USES, ids=[" ".join(use[0].split()) for use in USES]
)
def test_accesses_are_exact(simulation, statement, reads, writes):
    read, written = (set(np.ravel(eval(each, NAMES | {"n": NUMBERS})).tolist()) for each in (reads, writes))
    assert racing_elements(statement, device_writes=True) == read | written
    assert racing_elements(statement, device_writes=False) == written


@pytest.mark.parametrize("statement", [use[0] for use in USES if "pickle" not in use[0]])
def test_results_are_numpys(simulation, statement):
    ours, plain = NAMES | {"a": numbered()[1]}, NAMES | {"a": NUMBERS.astype(np.float32)}
    exec(statement, ours)
    exec(statement, plain)
    np.testing.assert_array_equal(ours["a"], plain["a"])
    if not isinstance(plain.get("r"), np.flatiter):
        np.testing.assert_equal(ours.get("r"), plain.get("r"))


def test_computed_arrays_are_plain_and_views_are_watched(simulation):
    _, array = numbered()
    computed = [array + 1, array.copy(), array[MASK], array.astype(int), pickle.loads(pickle.dumps(array))]
    assert {type(each) for each in computed} == {np.ndarray}
    assert type(array.sum()) is np.float32
    alias = array
    array *= 2
    assert array is alias
    assert isinstance(np.squeeze(array[None]), HostArray)


@pytest.mark.parametrize("keep", [lambda array: array[1:].T, np.asarray, memoryview, npusim.from_numpy])
def test_any_view_keeps_the_block_from_reuse(simulation, keep):
    pinned, array = numbered()
    address, kept = pinned.data_ptr(), keep(array)
    del pinned, array
    assert numbered()[0].data_ptr() != address
    del kept
    assert numbered()[0].data_ptr() == address


def test_an_early_read_sees_stale_values():
    with npusim.Simulation(schedule="lazy", on_finding="ignore"):
        pinned, array = numbered()
        pinned.copy_(npusim.zeros(SHAPE, device="npu"), non_blocking=True)
        assert array.sum() == NUMBERS.sum()
        npusim.synchronize()
        assert array.sum() == 0


def test_an_alias_by_from_numpy_is_checked_and_untracked():
    with npusim.Simulation(on_finding="collect") as sim:
        alias = npusim.from_numpy(numbered()[1][1:])
        assert alias.is_pinned()
        alias.to("npu", non_blocking=True)
        del alias
        numbered()
    assert [finding.kind for finding in sim.findings] == ["reuse-after-free"]
