"""pycox's data sets, under the same names and in the same cache.

Each is read with ``read_df()``, which returns a DataFrame with a row for each subject. The cache is
the folder that ``PYCOX_DATA_DIR`` names when pycox is first imported.

- ``support``, ``metabric``, ``gbsg``, ``flchain`` and ``nwtco`` are downloaded on first use.
- ``rr_nl_nhp``, ``sac3`` and ``sac_admin5`` are simulated on first use.
  ``read_df(add_true=True)`` adds their true event and censoring times.
- ``kkbox`` and ``kkbox_v1`` need a Kaggle account and a call of ``download_kkbox()``.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torchtuples as tt

from pycox_dha._pycox import pycox

__all__ = [
    "flchain",
    "gbsg",
    "kkbox",
    "kkbox_v1",
    "metabric",
    "nwtco",
    "rr_nl_nhp",
    "sac3",
    "sac_admin5",
    "support",
]

_host: Any = pycox.datasets
_SEED = 1234  # pycox's, so that the rows are the published ones
_BATCH_ROWS = 500


@contextmanager
def _borrowed_random_state(seed: int = _SEED) -> Iterator[None]:
    """Lend pycox's code a seeded global generator, and put the user's back afterwards."""
    shared: Any = np.random
    generator, state = shared.get_bit_generator(), shared.get_state(legacy=False)
    shared.set_bit_generator(np.random.MT19937())
    shared.seed(seed)
    try:
        yield
    finally:
        shared.set_bit_generator(generator)
        shared.set_state(state)


class _RowNames(_host.from_rdatasets._DatasetRdatasetsSurvival):
    """Sits below pycox's processing, which expects the former name of the first column."""

    def read_df(self) -> pd.DataFrame:
        return super().read_df().rename(columns={"rownames": "Unnamed: 0"})


class _Flchain(_host.from_rdatasets._Flchain, _RowNames):
    __doc__ = _host.flchain.__doc__


class _Nwtco(_host.from_rdatasets._Nwtco, _RowNames):
    __doc__ = _host.nwtco.__doc__


class _Simulated(_host.from_simulations._SimDataset):
    cols_true = ["duration_true", "event_true", "censoring_true"]  # noqa: RUF012

    def read_df(self, add_true: bool = False) -> pd.DataFrame:
        """Return the rows, simulating them on first use.

        Parameters
        ----------
        add_true
            Whether to add the ``*_true`` columns, which give the outcome away.

        Returns
        -------
        DataFrame
            The covariates, ``duration`` and ``event``.
        """
        with _borrowed_random_state():
            return super().read_df(bool(add_true))

    def checksum(self) -> bool:
        """Tell whether the rows are the ones that pycox published."""
        return self._checksum_df(self.read_df(add_true=True))


class _InBatches:
    """Draws what one of pycox's discrete-time simulators draws, a few rows' hazards at a time."""

    def __init__(self, simulator: Any) -> None:
        self.threshold = getattr(simulator, "threshold_res", None)
        self.simulator = simulator.sim if self.threshold else simulator

    def simulate(self, n: int, surv_df: bool = False) -> dict[str, np.ndarray]:
        simulator = self.simulator
        weights = tt.tuplefy(simulator.sample_weights(n))
        durations, events = np.empty((2, n))
        for first in range(0, n, _BATCH_ROWS):
            rows = slice(first, first + _BATCH_ROWS)
            logits = simulator.logit_haz(simulator.times[1:], *weights.iloc[rows])
            drawn = simulator.sample_event_times(logits)
            durations[rows] = np.nan_to_num(drawn, nan=simulator.times[-1])
            events[rows] = ~np.isnan(drawn)
            if self.threshold:
                crossed = self.threshold({"surv_df": simulator.surv_df(logits)})
                durations[rows], events[rows] = crossed["durations"], crossed["events"]
        covariates = np.hstack(tt.tuplefy(simulator.sample_covs(weights)).flatten())
        return {"covs": covariates, "durations": durations, "events": events}


class _DiscreteTime:
    path: Path
    _study: Any
    _n_rows: int
    _censoring_covariates: bool

    def _simulate_data(self) -> None:
        study = self._study()
        study.sim_surv, study.sim_censor = _InBatches(study.sim_surv), _InBatches(study.sim_censor)
        rows = study.dict2df(study.simulate(self._n_rows), True, self._censoring_covariates)
        rows.to_feather(self.path)


class _RRNLNPH(_Simulated, _host.from_simulations._RRNLNPH):
    __doc__ = _host.rr_nl_nhp.__doc__


class _SAC3(_DiscreteTime, _Simulated, _host.from_simulations._SAC3):
    __doc__ = _host.sac3.__doc__
    _study, _n_rows = pycox.simulations.SimStudySACCensorConst, 100_000
    _censoring_covariates = False


class _SACAdmin5(_DiscreteTime, _Simulated, _host.from_simulations._SACAdmin5):
    __doc__ = _host.sac_admin5.__doc__
    _study, _n_rows = pycox.simulations.SimStudySACAdmin, 50_000
    _censoring_covariates = True


class _FromKaggle(_host.from_kkbox._DatasetKKBoxChurn):
    def read_df(self, *args: Any, **kwargs: Any) -> pd.DataFrame:
        """Return the rows, or raise `FileNotFoundError` if they have not been downloaded.

        Parameters
        ----------
        *args, **kwargs
            The options of pycox's ``read_df`` for this data set, such as ``log_trans``.

        Returns
        -------
        DataFrame
            The covariates, ``duration``, ``event`` and the subscriber ``msno``.
        """
        rows = super().read_df(*args, **kwargs) if self._path_dir.exists() else None
        if rows is None:
            raise FileNotFoundError(
                f"{self.name} is not in {self._path_dir}. Set up a Kaggle account, then call "
                f"`pycox_dha.datasets.{self.name}.download_kkbox()`."
            )
        return rows

    def _make_train_test_split(self, seed: int = _SEED) -> None:
        with _borrowed_random_state(seed):
            super()._make_train_test_split(seed)


class _KKBoxV1(_FromKaggle):
    __doc__ = _host.kkbox_v1.__doc__


class _KKBox(_FromKaggle, _host.from_kkbox._DatasetKKBoxAdmin):
    __doc__ = _host.kkbox.__doc__


#: 8,873 seriously ill adults in hospital, from the SUPPORT study.
support = _host.support
#: 1,904 women with breast cancer, from the METABRIC study.
metabric = _host.metabric
#: 2,232 women with breast cancer, from Rotterdam and the German Breast Cancer Study Group.
gbsg = _host.gbsg
#: Serum free light chain and mortality in Olmsted County, from R's ``survival``.
flchain = _Flchain()
#: Relapse in the National Wilms' Tumor Study, from R's ``survival``.
nwtco = _Nwtco()
#: 25,000 simulated rows whose hazards are neither linear nor proportional.
rr_nl_nhp = _RRNLNPH()
#: 100,000 simulated rows with discrete times and 45 covariates.
sac3 = _SAC3()
#: 50,000 simulated rows with discrete times and a known end of follow-up for each.
sac_admin5 = _SACAdmin5()
#: Churn among the subscribers of KKBOX, with each one's known end of follow-up.
kkbox = _KKBox()
#: pycox's first version of the KKBOX data, as in the paper on Cox-Time.
kkbox_v1 = _KKBoxV1()
