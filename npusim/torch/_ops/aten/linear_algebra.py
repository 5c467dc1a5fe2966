"""Factorisations and solvers."""

from __future__ import annotations

from npusim.torch._ops.spec import define, everywhere

# They restride and conjugate their outputs. LAPACK counts pivots from one, and does not check them.
define("*linalg*", trusts_outs=False, one_based_arguments=frozenset({"pivots"}))
define("lu_solve", one_based_arguments=frozenset({"pivots"}))

# The host reads a status.
define("_linalg_eigh _linalg_eigvals _linalg_svd cholesky linalg_eig", waits_after=everywhere())
