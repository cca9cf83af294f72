"""Simulated tables of the kinds that users bring, with known survival curves.

A design returns a raw table, its rows' true survival, and when each row's follow-up would end. The
survival function takes times that broadcast against the rows, and depends on the table alone.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.special import expit

Survival = Callable[[np.ndarray], np.ndarray]
Cohort = tuple[pd.DataFrame, Survival, np.ndarray]


def proportional(log_risk: np.ndarray, baseline: Callable[[np.ndarray], np.ndarray]) -> Survival:
    """Return a Cox model's survival, given its baseline cumulative hazard."""
    return lambda t: np.exp(-baseline(t) * np.exp(log_risk))


def follow_up(rng: Generator, n: int, longest: float) -> np.ndarray:
    """Rows enrol over the first two thirds of a study, and some drop out before it closes."""
    return np.minimum(rng.uniform(longest / 3, longest, n), rng.exponential(3 * longest, n))


def correlated(rng: Generator, n: int, width: int, neighbours: float) -> np.ndarray:
    """Return standard normal columns, where `neighbours` is the correlation of adjacent ones."""
    shocks = rng.normal(size=(n, width))
    shocks[:, 1:] *= np.sqrt(1 - neighbours**2)
    return lfilter([1], [1, -neighbours], shocks)


def with_noise(rng: Generator, count: int, **columns: np.ndarray) -> pd.DataFrame:
    """Return a table of `columns`, followed by `count` that say nothing."""
    table = pd.DataFrame(columns)
    return table.join(pd.DataFrame(correlated(rng, len(table), count, 0.3)).add_prefix("other"))


def clinic(rng: Generator, n: int) -> Cohort:
    """A Cox model with categories. A test is ordered for the sicker, so its gap is good news."""
    age, albumin = rng.normal(64, 11, n).round(), rng.normal(38, 5, n).round()
    stage, site = rng.choice(4, n, p=[0.3, 0.3, 0.25, 0.15]), rng.choice(6, n)
    male, tested = rng.random(n) < 0.55, rng.random(n) < 0.45 + 0.12 * stage
    marker = rng.normal(0.3 * stage, 1)
    log_risk = (
        0.03 * (age - 64)
        - 0.05 * (albumin - 38)
        + 0.2 * male
        + np.array([0, 0.3, 0.8, 1.5])[stage]
        + np.array([0, 0.1, -0.2, 0.4, 0, -0.1])[site]
        + np.where(tested, 0.35 * marker, -0.5)
    )
    table = with_noise(
        rng,
        3,
        age=age,
        albumin=albumin,
        sex=np.where(male, "male", "female"),
        stage=np.array(["I", "II", "III", "IV"])[stage],
        site=site.astype(str),
        marker=np.where(tested, marker, np.nan),
    )
    return table, proportional(log_risk, lambda t: 0.8 * np.expm1(0.1 * t)), follow_up(rng, n, 8)


def weak_signal(rng: Generator, n: int) -> Cohort:
    """A questionnaire of scales and yes-or-no items, five of which matter a little."""
    latent = correlated(rng, n, 16, 0.4)
    answers = np.c_[np.clip(np.round(3 + latent[:, :8]), 1, 5), latent[:, 8:] > 0.5]
    log_risk = answers[:, [0, 3, 6, 9, 13]] @ [0.15, -0.12, 0.1, 0.25, 0.2]
    table = pd.DataFrame(answers).add_prefix("item")
    return table, proportional(log_risk, lambda t: (t / 40) ** 0.8), follow_up(rng, n, 36)


def log_logistic(rng: Generator, n: int) -> Cohort:
    """Accelerated failure times, whose hazard rises and falls and whose hazard ratios fade."""
    x, dose, grade = correlated(rng, n, 3, 0.5), rng.lognormal(0, 0.7, n), rng.choice(3, n)
    median = np.exp(3 + x @ [0.5, -0.35, 0.2] + 0.4 * np.log(dose) - 0.35 * grade)
    table = with_noise(rng, 5, a=x[:, 0], b=x[:, 1], c=x[:, 2], dose=dose, grade=grade.astype(str))
    return table, lambda t: 1 / (1 + (t / median) ** 2.2), follow_up(rng, n, 60)


def delayed_effect(rng: Generator, n: int) -> Cohort:
    """Body mass has a U-shaped effect, and a treatment halves the hazard from the sixth month."""
    bmi, age, treated = rng.lognormal(3.27, 0.18, n), rng.uniform(35, 85, n), rng.random(n) < 0.5
    rate = 0.022 * np.exp(1.2 * np.log1p(((bmi - 26) / 6) ** 2) + 0.025 * (age - 60))
    table = with_noise(rng, 5, bmi=bmi, age=age, arm=np.where(treated, "treated", "control"))

    def survival(t: np.ndarray) -> np.ndarray:
        return np.exp(-rate * (t - 0.5 * treated * np.maximum(t - 6, 0)))

    return table, survival, follow_up(rng, n, 48)


def thresholds(rng: Generator, n: int) -> Cohort:
    """Loans whose risk of default steps where a lender's rules do, mostly two or three at once."""
    score, used = rng.normal(680, 60, n).round(), rng.beta(2, 2.5, n)
    income, late = rng.lognormal(10.8, 0.6, n).round(-2), rng.poisson(0.7, n)
    home = rng.choice(["rent", "mortgage", "own"], n, p=[0.45, 0.4, 0.15])
    log_risk = (
        0.5 * (score < 660)
        + 1.1 * ((score < 620) & (used > 0.5))
        + 0.9 * ((income < 35_000) & (home == "rent"))
        + 0.8 * ((late >= 2) & (score >= 660))
        - 1.0 * ((score >= 720) & (used < 0.4) & (late == 0))
    )
    table = with_noise(rng, 10, score=score, used=used, income=income, late=late, home=home)
    return table, proportional(log_risk, lambda t: (t / 90) ** 1.2), follow_up(rng, n, 60)


def machines(rng: Generator, n: int) -> Cohort:
    """Early faults and wear-out, each driven by its own smooth interactions."""
    load, heat, speed, damp, fit = correlated(rng, n, 5, 0.25).T
    faults = 0.06 * np.exp(0.7 * fit - 0.5 * np.tanh(speed * damp))
    resonance = np.exp(-((speed - 0.6 * load) ** 2))
    life = 7 * np.exp(-0.9 * expit(2 * load) * expit(2 * heat) - 0.5 * resonance)
    shape = 2.5 + np.tanh(damp - heat)
    table = with_noise(rng, 5, load=load, heat=heat, speed=speed, damp=damp, fit=fit)
    return table, lambda t: np.exp(-faults * t**0.5 - (t / life) ** shape), follow_up(rng, n, 8)


def dense_wide(rng: Generator, n: int) -> Cohort:
    """600 assays that reflect 15 pathways. Every one has a small effect."""
    loadings = rng.normal(size=(15, 600)) / np.sqrt(30)
    x = rng.normal(size=(n, 15)) @ loadings + rng.normal(size=(n, 600)) / np.sqrt(2)
    log_risk = x @ (rng.normal(size=15) @ loadings + rng.normal(size=600))
    survival = proportional(0.9 * log_risk / log_risk.std(), lambda t: (t / 6) ** 1.1)
    return pd.DataFrame(x).add_prefix("assay"), survival, follow_up(rng, n, 10)


def sparse_wide(rng: Generator, n: int) -> Cohort:
    """Age and 1,000 linked genotypes, of which eight have an effect."""
    cuts = rng.uniform(0, 1, 1000)
    alleles = np.sum([correlated(rng, n, 1000, 0.7) > cuts for _ in range(2)], axis=0)
    causal, age = alleles[:, rng.choice(1000, 8, replace=False)], rng.normal(60, 10, n)
    effects = np.linspace(0.8, 0.3, 8) * rng.choice([-1, 1], 8)
    log_risk = (causal - causal.mean(axis=0)) @ effects + 0.04 * (age - 60)
    table = pd.DataFrame(alleles).add_prefix("snp").assign(age=age)
    return table, proportional(log_risk, lambda t: (t / 9) ** 1.5), follow_up(rng, n, 15)


def products(rng: Generator, n: int) -> Cohort:
    """Warranty claims on 4,000 products of 40 brands in 200 shops. Most products sell a few."""
    popularity = rng.lognormal(0, 1.4, 4000)
    product, shop = rng.choice(4000, n, p=popularity / popularity.sum()), rng.choice(200, n)
    brand, price = product % 40, rng.lognormal(4, 0.8, 4000)[product] * rng.uniform(0.7, 1, n)
    log_risk = (
        0.35 * rng.standard_t(5, 4000)[product]
        + rng.normal(0, 0.35, 40)[brand]
        + rng.normal(0, 0.2, 200)[shop]
        - 0.3 * (np.log(price) - 4)
    )
    labels = {"product": product, "brand": brand, "shop": shop}
    table = with_noise(rng, 2, price=price, **{k: v.astype(str) for k, v in labels.items()})
    return table, proportional(log_risk, lambda t: (t / 70) ** 0.7), follow_up(rng, n, 36)


def daily_churn(rng: Generator, n: int) -> Cohort:
    """Whole days. Many leave when a 14-day trial ends, and then at their own plan's renewals."""
    plan, trial = rng.choice(3, n, p=[0.5, 0.3, 0.2]), rng.random(n) < 0.6
    sessions, channel = rng.negative_binomial(2, 0.2, n), rng.choice(8, n)
    idle = 2 - np.log1p(sessions)
    period, at_renewal = np.array([30, 91, 365])[plan], np.array([0.09, 0.17, 0.4])[plan]
    multiplier = np.exp(0.35 * idle + rng.normal(0, 0.2, 8)[channel])
    table = with_noise(
        rng,
        2,
        plan=np.array(["monthly", "quarterly", "yearly"])[plan],
        trial=trial.astype(int),
        sessions=sessions,
        channel=channel.astype(str),
    )

    def survival(t: np.ndarray) -> np.ndarray:
        day = np.floor(t)
        renewals = np.maximum(day - 14 * trial, 0) // period
        paying = multiplier * (0.0004 * day + at_renewal * renewals**0.8)
        return np.exp(-paying - 0.25 * np.exp(0.8 * idle) * trial * (day >= 14))

    return table, survival, np.ceil(rng.uniform(0, 730, n))


def rare_events(rng: Generator, n: int) -> Cohort:
    """A screening cohort where about 1% have the event. Older people leave sooner."""
    age, pressure = rng.uniform(30, 80, n).round(), rng.normal(128, 17, n).round()
    smoker, carrier = rng.random(n) < 0.2, rng.random(n) < 0.02
    log_risk = (
        0.055 * (age - 55)
        + 0.025 * np.maximum(pressure - 130, 0)
        + smoker * (0.8 - 0.015 * (age - 55))
        + 1.3 * carrier
    )
    table = with_noise(rng, 8, age=age, pressure=pressure, smoker=1 * smoker, carrier=1 * carrier)
    exits = np.minimum(follow_up(rng, n, 10), rng.exponential(2 * (95 - age)))
    return table, proportional(log_risk, lambda t: 0.012 * np.expm1(0.06 * t)), exits


TRAINING_ROWS = {
    clinic: 350,
    weak_signal: 600,
    log_logistic: 1500,
    delayed_effect: 2500,
    thresholds: 12_000,
    machines: 10_000,
    dense_wide: 400,
    sparse_wide: 600,
    products: 25_000,
    daily_churn: 20_000,
    rare_events: 40_000,
}
