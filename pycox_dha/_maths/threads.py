"""One thread for the linear algebra of a fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import scipy.linalg  # noqa: F401 (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)  # finding them takes 10 ms


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Enclose or decorate a fit.

    Its products are small, and NumPy, SciPy and torch each have threads that spin while they wait,
    so that a second core would make it up to twice as slow.
    """
    with _pools().limit(limits=1, user_api="blas"):
        yield
