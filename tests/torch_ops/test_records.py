"""The operator records against PyTorch's own schemas."""

from fnmatch import filter as matching

import pytest
import torch


def overloads():
    names = torch._C._dispatch_get_all_op_names()
    return [name if "." in name else f"{name}.default" for name in names]


def test_every_record_is_of_an_operator_that_exists(sim):
    from npusim.torch._ops.spec import defined_names

    known = [*overloads(), *(name.partition(".")[0] for name in overloads())]
    unknown = {name for name in defined_names() if not matching(known, name)}
    # PyTorch 2.14 dropped the first, and added the second.
    assert unknown <= {"aten::cholesky", "aten::linalg_matrix_sqrth"}


def test_an_operator_has_one_record(sim):
    from npusim.torch._ops.spec import define

    with pytest.raises(ValueError, match="aten::mm has a record already"):
        define("mm", is_random=True)
    with pytest.raises(TypeError, match="is_randm"):
        define("something_new", is_randm=True)
