"""Every public model behind one interface, for the tests that hold for all of them."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from pycox_dha import (
    DHA,
    DHASurvivalAnalysis,
    HarmonicCoxFitter,
    HarmonicCoxPH,
    HarmonicCoxSurvivalAnalysis,
    Target,
)
from pycox_dha.nets import TwoTowerNet


def outcome_frame(durations, events, entry):
    columns = {"duration": durations, "event": events} | ({} if entry is None else {"entry": entry})
    return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})


class Adapter:
    is_dha = imputes = needs_full_rank = False
    scales = True
    has_net = True
    noise = 0.06  # the most that mean survival moves when a net's training takes another course

    def __init__(self, n_columns=3, **options):
        self.model = self.build(n_columns, **options)

    def survival(self, x, times, **options):
        """Subject x time."""
        output = self.raw_survival(x, times, **options)
        return output.to_numpy().T if isinstance(output, pd.DataFrame) else output

    def median(self, x):
        return np.asarray(self.model.predict_median(x))


class Pycox(Adapter):
    scales = False

    def fit(self, x, durations, events, entry=None, weights=None, frequency=None):
        self.model.fit(
            x, Target(durations, events, entry, weights), verbose=False, frequency=frequency
        )
        return self

    def raw_survival(self, x, times, **options):
        return self.model.predict_surv_df(x, times=times, **options)


class PycoxDHA(Pycox):
    is_dha = True

    def build(self, n_columns, **options):
        return DHA(TwoTowerNet(n_columns), random_state=0, **options)


class PycoxCox(Pycox):
    def build(self, n_columns, **options):
        net = nn.Linear(n_columns, 1, bias=False)
        nn.init.zeros_(net.weight)
        return HarmonicCoxPH(
            net, torch.optim.Adam(net.parameters(), 0.01), random_state=0, **options
        )


class Lifelines(Adapter):
    needs_full_rank, has_net, noise = True, False, 1e-8

    def build(self, n_columns, **options):
        return HarmonicCoxFitter(**options)

    def fit(self, x, durations, events, entry=None, weights=None, frequency=None):
        outcome = outcome_frame(durations, events, entry)
        df = x.assign(**{name: values.to_numpy() for name, values in outcome.items()})
        given = {"entry": entry, "weights": weights, "frequency": frequency}
        given = {role: np.ravel(values) for role, values in given.items() if values is not None}
        self.model.fit(df.assign(**given), **{f"{role}_col": role for role in given})
        return self

    def raw_survival(self, x, times, **options):
        return self.model.predict_survival_function(x, times=times, **options)


class Estimator(Adapter):
    imputes = True

    def fit(self, x, durations, events, entry=None, weights=None, frequency=None):
        y = outcome_frame(durations, events, entry).set_axis(x.index)
        self.model.fit(x, y, weights, frequency=frequency)
        return self

    def raw_survival(self, x, times, **options):
        return self.model.predict_survival_function(x, times=times, return_array=True, **options)


class EstimatorDHA(Estimator):
    is_dha, noise = True, 0.04

    def build(self, n_columns, **options):
        return DHASurvivalAnalysis(random_state=0, **options)


class EstimatorLinear(Estimator):
    has_net, noise = False, 1e-8

    def build(self, n_columns, **options):
        return HarmonicCoxSurvivalAnalysis(**options)


class EstimatorDeepSurv(Estimator):
    def build(self, n_columns, **options):
        return HarmonicCoxSurvivalAnalysis((16,), random_state=0, **options)


ADAPTERS = [PycoxDHA, PycoxCox, Lifelines, EstimatorDHA, EstimatorLinear, EstimatorDeepSurv]
