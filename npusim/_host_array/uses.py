"""numpy's functions, methods and indices, by what they do to an array."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# numpy's functions, by what they do to their first argument. All others read every array that they get.
IGNORE_VALUES = _words(
    "can_cast common_type diag_indices_from empty_like iscomplexobj isrealobj may_share_memory ndim "
    "ones_like result_type shape shares_memory size tril_indices_from triu_indices_from zeros_like"
)
VIEW_IF_POSSIBLE = _words(
    "array_split astype atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to conj conjugate diag "
    "diagonal dsplit expand_dims flip fliplr flipud hsplit imag ix_ matrix_transpose moveaxis ravel real "
    "reshape rollaxis rot90 sliding_window_view split squeeze swapaxes transpose unstack vsplit"
)
SELECT = _words("delete take take_along_axis")
MASKED_REDUCTIONS = _words("all amax amin any max mean min prod std sum var")
SCATTER = _words("copyto fill_diagonal place put put_along_axis putmask")

READING_METHODS = _words(
    "__bool__ __complex__ __contains__ __copy__ __deepcopy__ __float__ __format__ __index__ __int__ "
    "__reduce__ __reduce_ex__ all any argmax argmin argpartition argsort choose clip compress copy cumprod "
    "cumsum dot dump dumps flatten max mean min nonzero prod repeat round searchsorted std sum tobytes "
    "tofile tolist trace var"
)
WRITING_METHODS = _words("fill partition setfield sort")
VIEWING_METHODS = _words("astype conj conjugate ravel reshape")


def is_basic(key: Any) -> bool:
    """Tell whether an index gives a view or one element."""
    if type(key) is tuple:
        return all(map(is_basic, key))
    return key is None or key is ... or (isinstance(key, int | slice | np.integer) and type(key) is not bool)


def picks_one_element(key: Any, ndim: int) -> bool:
    """Tell whether a basic index gives an element, and not a view."""
    parts = key if type(key) is tuple else (key,)
    return len(parts) == ndim and all(isinstance(part, int | np.integer) for part in parts)


def as_view(key: Any) -> tuple[Any, ...]:
    """Extend a basic index so that it gives a view even of one element."""
    parts = key if type(key) is tuple else (key,)
    return parts if any(part is ... for part in parts) else (*parts, ...)
