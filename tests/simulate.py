"""Simulated cohorts whose truth has a closed form."""

import numpy as np


def censor(rng, times, upper):
    """Censor event times uniformly up to `upper`."""
    limit = rng.uniform(0, upper, len(times))
    return np.minimum(times, limit), (times <= limit).astype(int)


def exponential(n=600, seed=0):
    """Three covariates, and the constant hazard `rate(x)`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3)).astype("float32")
    return x, censor(rng, rng.exponential(1 / rate(x)), 30)


def rate(x):
    return 0.1 * np.exp(0.8 * x[:, 0] - 0.5 * x[:, 1])


def two_populations(n, seed):
    """Risk follows x1 in the 30% at high risk (z = 1), and x2 in the rest."""
    rng = np.random.default_rng(seed)
    z, x1, x2 = rng.random(n) < 0.3, *rng.normal(size=(2, n))
    hazard = 0.05 * np.exp(4 * z + z * x1 + (1 - z) * x2)
    times = rng.exponential(1 / hazard)
    return np.c_[z, x1, x2].astype("float32"), (np.minimum(times, 1), times <= 1), hazard


def competing(n, seed):
    """Two causes with constant hazards, shape (n, 2)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3)).astype("float32")
    hazards = np.c_[0.1 * np.exp(0.7 * x[:, 0]), 0.05 * np.exp(0.7 * x[:, 1] - 0.4 * x[:, 0])]
    times = rng.exponential(1 / hazards)
    durations, observed = censor(rng, times.min(axis=1), 30)
    return x, (durations, observed * (1 + times.argmin(axis=1))), hazards


def incidence(hazards, times):
    """The cumulative incidence of constant hazards: cause x time x subject."""
    total = hazards.sum(axis=1)
    return (hazards.T / total)[:, None] * -np.expm1(-np.outer(times, total))


def weibull_survival(x, times):
    return np.exp(-np.outer(np.exp(0.7 * x[:, 0]), (np.asarray(times) / 5) ** 1.5))


def delayed(n, seed):
    """Weibull times, of which about half are never seen because they precede the entry."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4 * n, 2)).astype("float32")
    times = 5 * (rng.exponential(size=4 * n) / np.exp(0.7 * x[:, 0])) ** (1 / 1.5)
    entry = np.maximum(rng.uniform(-1, 9, 4 * n), 0)
    seen = np.flatnonzero(times > entry)[:n]
    x, times, entry = x[seen], times[seen], entry[seen]
    return x, (np.minimum(times, entry + 6), times <= entry + 6, entry)


def recurrent(n_subjects, seed):
    """Poisson events over (0, 4] at rate 0.5 exp(0.5 x), as start-stop rows with ids."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_subjects, 1)).astype("float32")
    rows = []
    for subject, count in enumerate(rng.poisson(2 * np.exp(0.5 * x[:, 0]))):
        edges = np.r_[0, np.sort(rng.uniform(0, 4, count)), 4]
        rows += [(subject, edges[i], edges[i + 1], i < count) for i in range(count + 1)]
    ids, entry, stop, events = np.array(rows).T
    return x[ids.astype(int)], (stop, events, entry), ids.astype(int)
