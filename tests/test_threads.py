"""A fit that is too small to share takes one thread, and gives the others back."""

import pandas as pd
import pytest
import simulate
import torch
import torchtuples as tt
from threadpoolctl import threadpool_info, threadpool_limits

from pycox_dha import DHA, HarmonicCoxFitter
from pycox_dha._fitter import _fit
from pycox_dha.nets import TwoTowerNet

X, TARGET = simulate.exponential(300)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with threadpool_limits(2, "blas"):
        yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("width", "threads"), [(64, 1), (1024, 2)])
def test_only_a_large_net_trains_on_several_threads(width, threads):
    seen = []

    class Watch(tt.cb.Callback):
        def on_epoch_end(self):
            seen.append(torch.get_num_threads())

    DHA(TwoTowerNet(3, width)).fit(X, TARGET, epochs=1, callbacks=[Watch()], verbose=False)
    assert seen == [threads]
    assert torch.get_num_threads() == 2


def test_the_fitter_takes_one_thread_and_gives_the_rest_back_after_an_error(monkeypatch):
    def fail(*args):
        raise RuntimeError(blas_threads())

    monkeypatch.setattr(_fit, "_solve", fail)
    with pytest.raises(RuntimeError, match=r"^\{1\}$"):
        HarmonicCoxFitter().fit(pd.DataFrame(X).assign(duration=TARGET[0], event=TARGET[1]))
    assert blas_threads() == {2}
