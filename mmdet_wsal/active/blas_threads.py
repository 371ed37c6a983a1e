"""Context managers for the BLAS thread count.

On a query's small matrices, thread synchronization costs more than it saves, especially on a loaded machine.
"""

from contextlib import AbstractContextManager

import scipy.linalg  # noqa: F401  # SciPy bundles its own BLAS, which threadpoolctl detects only once loaded
from threadpoolctl import ThreadpoolController

_BLAS = ThreadpoolController().select(user_api="blas")
_INITIAL_THREAD_COUNT = max((library["num_threads"] for library in _BLAS.info()), default=1)


def limit_blas_to_one_thread() -> AbstractContextManager[object]:
    return _BLAS.limit(limits=1)


def restore_blas_threads() -> AbstractContextManager[object]:
    return _BLAS.limit(limits=_INITIAL_THREAD_COUNT)
