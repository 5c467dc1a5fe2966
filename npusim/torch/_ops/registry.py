"""Which kernel each operator gets."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from npurt import current_runtime
from npusim.torch._backend import transfers
from npusim.torch._compat import private
from npusim.torch._ops import attention, composites, cpu_kernels, immediate, indexing, tensors
from npusim.torch._ops.execution import Kernel
from npusim.torch._ops.kernel import deferred

# The CPU's kernels for these only look at, or rearrange, a tensor's description.
_VIEWS = "view _reshape_alias unfold view_as_real view_as_complex is_set_to _fused_sdp_choice"
# One kernel on hardware, though PyTorch's definition for other backends is in terms of other operators.
_WHOLE = "convolution _convolution convolution_backward sum mean _safe_softmax _grouped_mm"
_WHOLE_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_COPIES = ("clone", "_foreach_copy", "_foreach_copy_", "_foreach_clone")
_OTHER_KINDS = {
    "SparsePrivateUse1": "sparse",
    "SparseCsrPrivateUse1": "sparse",
    "QuantizedPrivateUse1": "quantized",
    "NestedTensorPrivateUse1": "nested",
}

# Registrations last only as long as their library objects.
_libraries: list[torch.library.Library] = []


def register() -> None:
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, everything))
    own = _views_and_factories() | {name: _unseen(kernel) for name, kernel in _own_kernels().items()}
    above_autograd = _composites()
    for name, kernel in (own | above_autograd).items():
        aten.impl(name, kernel, "PrivateUse1")
    for name, kernel in above_autograd.items():
        aten.impl(name, kernel, "AutogradPrivateUse1")
    # The fallback would serve these as well, but at twice the cost.
    for name in private.all_operator_names():
        namespace, _, short = name.partition("::")
        if namespace == "aten" and short not in own and short not in above_autograd and _is_one_kernel(short):
            aten.impl(short, deferred(name), "PrivateUse1")
    everything.fallback(_fallback, "PrivateUse1")
    for key, kind in _OTHER_KINDS.items():
        everything.fallback(partial(_refuse, kind), key)


def _views_and_factories() -> dict[str, Kernel]:
    return {
        **{name: private.kernel_for(f"aten::{name}", "CPU") for name in _VIEWS.split()},
        "as_strided": tensors.as_strided,
        "empty.memory_format": tensors.empty,
        "empty_strided": tensors.empty_strided,
        "_efficientzerotensor": tensors.zero_tensor,
    }


def _own_kernels() -> dict[str, Kernel]:
    return {
        "resize_": tensors.resize_,
        "set_": tensors.set_nothing,
        "set_.source_Storage": tensors.set_storage,
        "set_.source_Storage_storage_offset": tensors.set_storage,
        "set_.source_Tensor": tensors.set_tensor,
        "copy_": transfers.copy_,
        "_to_copy": transfers.to_copy,
        "clone": transfers.clone,
        "_local_scalar_dense": immediate.item,
        "record_stream": transfers.record_stream,
        "index.Tensor": partial(indexing.index, deferred("aten::index.Tensor")),
        "index.Tensor_out": partial(indexing.index, deferred("aten::index.Tensor_out")),
        "_index_put_impl_": partial(indexing.index_put, deferred("aten::_index_put_impl_")),
        "_nested_tensor_from_mask_left_aligned": composites.mask_is_left_aligned,
        **{
            f"normal.{variant}": partial(immediate.normal, deferred(f"aten::normal.{variant}"))
            for variant in ("Tensor_Tensor", "Tensor_Tensor_out", "float_Tensor", "float_Tensor_out")
        },
    }


def _unseen(kernel: Kernel) -> Kernel:
    """Hide what a kernel asks of its tensors from their subclasses' `__torch_function__`."""

    def unseen(*args: Any, **options: Any) -> Any:
        with private.no_torch_function():
            return kernel(*args, **options)

    return unseen


def _composites() -> dict[str, Kernel]:
    products = ("mm", "bmm", "addmm", "baddbmm")
    return {
        **{f"{name}.dtype": composites.widening(getattr(torch, name)) for name in products},
        "scaled_dot_product_attention": attention.attention,
        "_thnn_fused_lstm_cell": composites.lstm_cell,
        "_thnn_fused_gru_cell": composites.gru_cell,
        "_has_compatible_shallow_copy_type": _unseen(tensors.can_share_data),
    }


def _is_one_kernel(short: str) -> bool:
    name, base = f"aten::{short}", short.partition(".")[0]
    if base in _COPIES or private.has_kernel(name, "CompositeImplicitAutograd"):
        return False
    if private.has_kernel(name, "CPU") or name in cpu_kernels.SUBSTITUTES:
        return True
    if not private.has_kernel(name, "CompositeExplicitAutograd"):
        return False
    if base in _WHOLE.split() or base.startswith(_WHOLE_PREFIXES):
        return not short.endswith("out")
    return torch.Tag.pointwise in private.overload(name).tags


_deferred_once = cache(deferred)


def _fallback(overload: Any, /, *args: Any, **options: Any) -> Any:
    """Operators outside aten, and those with no CPU kernel."""
    return _deferred_once(overload.name())(*args, **options)


def _refuse(kind: str, overload: Any, /, *args: Any, **options: Any) -> Any:
    raise current_runtime().refuse(f"{overload.name()} ({kind} tensors on the device)")
