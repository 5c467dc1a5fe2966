"""The operators that torch_npu runs on the CPU, so that the host waits for them.

They have a CPU kernel, no composite one, and no entry for torch 2.13 in op_plugin_functions.yaml of
Ascend/op-plugin (517f2e7) or in npu_native_functions.yaml of Ascend/pytorch (9e73e70). Left out are those that
only the CPU's own code calls, those for sparse, nested and quantized tensors, and `out=` overloads of operators
that have a kernel otherwise. `linalg_cholesky_ex` falls back too: see `linear_algebra`.
"""

from __future__ import annotations

import torch

from npusim.torch._ops.spec import Arguments, always, amend

_WITHOUT_KERNEL = """
    _assert_async _cholesky_solve_helper _compute_linear_combination _ctc_loss.Tensor
    _ctc_loss_backward.Tensor _dirichlet_grad _embedding_bag_backward _embedding_bag_dense_backward
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_adagrad_ _fused_adam_
    _fused_adamw_.tensor_lr _fused_moving_avg_obs_fq_helper _histogramdd_bin_edges _histogramdd_from_bin_cts
    _histogramdd_from_bin_tensors _int_mm _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet
    _linalg_solve_ex _logcumsumexp _masked_softmax_backward _pdist_backward _sample_dirichlet
    _segment_reduce_backward _standard_gamma _standard_gamma_grad _transformer_encoder_layer_fwd
    _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward _weight_int8pack_mm batch_norm_update_stats
    binomial cauchy_ cholesky cholesky_inverse copysign copysign_ digamma digamma_
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask fmax fmin
    fractional_max_pool2d fractional_max_pool2d_backward fractional_max_pool3d
    fractional_max_pool3d_backward frexp geometric_ geqrf hash_tensor heaviside heaviside_ histogram
    huber_loss huber_loss_backward hypot hypot_ i0 i0_ igamma igamma_ igammac igammac_ index_reduce
    index_reduce_ lcm lcm_ lgamma lgamma_ linalg_eig linalg_eigvals linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp log_normal_ lu_unpack mode multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_backward mvlgamma mvlgamma_ nextafter nextafter_ nonzero_static ormqr poisson
    polygamma polygamma_ scatter.reduce scatter.value_reduce scatter_.reduce scatter_.value_reduce
    segment_reduce special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h
    special_hermite_polynomial_he special_i0e special_i1 special_i1e special_laguerre_polynomial_l
    special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta
    unique_dim_consecutive
"""


def _is_no_plain_sum(arguments: Arguments) -> bool:
    is_sum = arguments["reduce"] == "sum" and arguments.get("include_self", True)
    return not (is_sum and arguments["self"].dtype == torch.float32)


amend(_WITHOUT_KERNEL, falls_back_to_cpu={"ascend": always})
# These have kernels of their own, which hand some calls to the CPU.
amend("scatter_reduce.two scatter_reduce_.two", falls_back_to_cpu={"ascend": _is_no_plain_sum})
