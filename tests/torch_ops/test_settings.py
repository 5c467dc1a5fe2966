"""A queued kernel runs with PyTorch's settings as they were at its call, and leaves the program's alone."""

import pytest
import torch

from tests.torch_ops.support import ones, options


@options(schedule="lazy")
@pytest.mark.parametrize(("then", "later"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float32)])
def test_the_default_dtype(sim, then, later):
    torch.set_default_dtype(then)
    on_host = torch.arange(1001, 1004)
    expected, actual = (
        [each / 3, each.sqrt(), each * 0.1, each.logsumexp(0)] for each in (on_host, on_host.cuda())
    )
    torch.set_default_dtype(later)
    torch.testing.assert_close([each.cpu() for each in actual], expected, rtol=0, atol=0)
    assert torch.get_default_dtype() is later


@options(schedule="lazy")
def test_deterministic_mode(sim):
    def put():
        return ones(4).put_(torch.arange(2, device="cuda"), 2 * ones(2))

    result = put()
    torch.use_deterministic_algorithms(True)
    assert result.tolist() == [2, 2, 1, 1]
    assert torch.are_deterministic_algorithms_enabled()
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        put()


@options(schedule="lazy")
def test_flushing_denormals(sim):
    tiny = torch.full((4,), 1e-40)
    result = tiny.cuda() * 2
    if not torch.set_flush_denormal(True):
        return
    torch.cuda.synchronize()
    assert not (tiny * 2).view(torch.int32).any()
    torch.set_flush_denormal(False)
    assert torch.equal(result.cpu(), tiny * 2)


def observed():
    mkldnn = torch.backends.mkldnn
    # With no precision set, it computes in IEEE float32.
    return mkldnn.enabled, *(
        each.fp32_precision.replace("none", "ieee") for each in (mkldnn.matmul, mkldnn.conv)
    )


@options(schedule="lazy")
@pytest.mark.parametrize(
    "change",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.set_flags(_fp32_precision='tf32')",
        "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
        "torch.backends.mkldnn.set_flags(False)",
    ],
)
def test_the_choice_of_algorithms(sim, change):
    seen = []

    @torch.library.custom_op("custom::look", mutates_args=["x"], device_types="cpu")
    def look(x: torch.Tensor) -> None:
        seen.append(observed())

    before = observed()
    look(ones(1))
    exec(change)
    after = observed()
    look(ones(1))
    assert (seen, before == after) == ([], False)
    torch.cuda.synchronize()
    assert (seen, observed()) == ([before, after], after)
