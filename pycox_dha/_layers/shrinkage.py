"""Prior variances by marginal likelihood, under a prior that suits sparse and dense effects."""

from functools import lru_cache

import numpy as np

_VARIANCES = np.append(0, 10 ** np.arange(-4.5, 1.6, 0.5))  # of a term's log hazard ratios
_STANDOUTS = np.array([0.1, 1, 4, 16, 64])  # how many terms of a kind may stand out from the rest
_LARGE = 0.15  # the usual variance of a term that stands out


def log_evidence(score: np.ndarray, information: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihood of a normal prior, over that of a coefficient of 0.

    With the `score` ``q`` and the `information` ``s`` taken at 0, and all other coefficients free,
    it is ``(q**2 a / (1 + a s) - log(1 + a s)) / 2`` for the `variance` ``a``.
    """
    ratio = 1 + variance * information
    return (score**2 * variance / ratio - np.log(ratio)) / 2


def shrunk_variances(
    score: np.ndarray,
    information: np.ndarray,
    sizes: np.ndarray,
    terms: np.ndarray,
    usual: float,
    absent: float,
) -> tuple[np.ndarray, float]:
    """Return a prior variance for each coefficient of one kind of term, and their log evidence.

    A term has a variance ``v``, and its coefficients ``a = v size``, as in `log_evidence`.
    Most terms of a kind have about one variance, which is near `usual`, or 0 with the chance
    `absent`. A few stand out. That variance, their number and each ``v`` are averaged over. The
    result shrinks each coefficient by its posterior mean of ``1 / (1 + a s)``.

    Parameters
    ----------
    score, information, sizes : shape (m,)
    terms : shape (m,)
        Each coefficient's term, numbered from 0.
    """
    n_terms = int(terms.max()) + 1
    variances = _VARIANCES[:, None] * sizes
    logs, left = log_evidence(score, information, variances), 1 / (1 + variances * information)
    cells = (terms + n_terms * np.arange(len(logs))[:, None]).ravel()
    logs = np.bincount(cells, logs.ravel()).reshape(len(logs), n_terms)
    highest = logs.max(axis=0)
    likelihoods = np.exp((logs - highest).clip(-200))
    priors, log_chances = _priors(n_terms, usual, absent)
    evidence = priors @ likelihoods
    log_chances = log_chances + np.log(evidence).sum(axis=1)
    chances = np.exp(log_chances - log_chances.max())
    posterior = (likelihoods * (priors.T @ (chances[:, None] / evidence)))[:, terms] * left
    total = highest.sum() + log_chances.max() + np.log(chances.sum())
    return (posterior * variances).sum(axis=0) / posterior.sum(axis=0), total


@lru_cache(256)
def _priors(n_terms: int, usual: float, absent: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate prior over `_VARIANCES`, and the log of its own chance."""
    logs = np.log(_VARIANCES[1:])

    def around(centre: np.ndarray | float, spread: float) -> np.ndarray:
        density = np.exp(-(((logs - centre) / spread) ** 2) / 2)
        return density / density.sum(axis=-1, keepdims=True)

    common = np.eye(len(_VARIANCES))
    common[1:, 1:] = around(logs[:, None], 1.0)
    standing_out = np.append(0, around(np.log(_LARGE), 1.7))
    shares = (_STANDOUTS / (_STANDOUTS + n_terms + 2))[:, None, None]
    priors = ((1 - shares) * common + shares * standing_out).reshape(-1, len(_VARIANCES))
    by_variance = np.append(absent, (1 - absent) * around(np.log(usual), 1.1))
    chances = np.outer(_STANDOUTS**-0.5, by_variance).ravel()
    return priors, np.log(chances / chances.sum())


def level_variance(score: np.ndarray, information: np.ndarray) -> float:
    """Return a category's likeliest variance, under an exponential prior on its root."""
    variances, step = 10 ** np.arange(-4, 1.1, 0.1), 1 + len(score) // 20_000
    logs = step * log_evidence(score[::step], information[::step], variances[:, None]).sum(axis=1)
    return float(variances[np.argmax(logs - 4 * np.sqrt(variances))])
