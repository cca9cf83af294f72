"""The HTML report: what it says, and what it must not hold."""

import base64
import re
from html.parser import HTMLParser
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import simulate
from adapters import outcome_frame
from lifelines import CoxPHFitter

from pycox_dha import (
    DHASurvivalAnalysis,
    ExtrapolationWarning,
    HarmonicCoxFitter,
    HarmonicCoxSurvivalAnalysis,
    evaluation,
)
from pycox_dha._report import sections
from pycox_dha._report.blocks import Picture
from pycox_dha._scoring import _validation

NAME, LEVEL = "<script>alert($1$)</script>", "<img src=//a.b/c>"


class Page(HTMLParser):
    """A file's tags, headings, table rows, and the text of its figures."""

    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.rows, self.figures = path.read_text(), [], [], []
        self.feed(self.source)
        self.headings = re.findall("<h2>(.*)</h2>", self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        elif tag == "mark":
            self.rows[-1][-1] += "!"
        elif tag == "img":
            kind, data = dict(attributes)["src"].split(",")
            assert kind == "data:image/svg+xml;base64"
            self.figures.append(base64.b64decode(data).decode())

    def handle_data(self, data):
        if self.tags and self.tags[-1] in ("td", "th", "mark", "small") and data.strip():
            self.rows[-1][-1] += " " * (self.tags[-1] == "small") + data

    def row(self, name):
        return next(row[1:] for row in self.rows if row[0] == name)


def cohort(n, seed, shift=0.0):
    x, target = simulate.exponential(n, seed)
    X = pd.DataFrame({NAME: x[:, 0], "b": x[:, 1], "age": 60 + 10 * (x[:, 2] + shift)})
    X["site"] = np.where(np.arange(n) % 4 < 1 + shift, LEVEL, "main")
    return X.assign(smoker=np.arange(n) % 10 < 3), outcome_frame(*target, None)


X_TRAIN, Y_TRAIN = cohort(800, 0)
X, Y = cohort(600, 1, shift=1.0)


@pytest.fixture(scope="module")
def model():
    return DHASurvivalAnalysis(layers="additive").fit(X_TRAIN, Y_TRAIN)


@pytest.fixture
def _undrawn(monkeypatch):
    """Work out every section, but leave the figures blank, for a test that reads only text."""
    monkeypatch.setattr(sections, "picture", lambda caption, *_, **__: Picture(caption, ""))


def test_a_report_has_every_section_and_nothing_that_runs_or_names_a_person(model, tmp_path):
    models = {NAME: model, "Cox": HarmonicCoxSurvivalAnalysis().fit(X_TRAIN, Y_TRAIN)}
    rows = X.assign(patient=[f"secret{i}" for i in range(600)])
    rows.loc[0, ["age", "site"]] = 987654.0, "secret clinic"
    scores = evaluation.report(models, rows, Y, tmp_path / "r.html", times=5, title=NAME)
    page = Page(tmp_path / "r.html")
    assert len(page.headings) == 7
    assert len(page.figures) >= 5
    assert not {"script", "link", "iframe"} & set(page.tags)
    assert page.tags.count("img") == len(page.figures)
    assert not re.search("secret|987,?654|988,000", page.source + "".join(page.figures))
    assert not re.search(r"<script|<image|href=\"[^#]", "".join(page.figures))
    assert "alert($1$)" in "".join(page.figures)
    assert not plt.get_fignums()
    expected = evaluation.score(models, rows, Y, times=5, metrics=scores["metric"].unique())
    pd.testing.assert_frame_equal(scores, expected)
    auc = expected[expected["metric"] == "auc"].iloc[0]
    assert page.row("AUC")[0] == f"{auc.value:.3f} {auc.lower:.3f} to {auc.upper:.3f}"
    assert page.row("Events") == [str(Y["event"].sum())]


@pytest.mark.parametrize("kind", ["DHA", "Cox", "fitter", "host"])
@pytest.mark.usefixtures("_undrawn")
def test_drift_is_marked_where_it_is_and_nowhere_else(kind, tmp_path):
    train, rows, options = X_TRAIN.drop(columns=NAME), X.drop(columns=NAME), {}
    if kind in ("DHA", "Cox"):
        dha = DHASurvivalAnalysis(layers="additive")
        fitted = (dha if kind == "DHA" else HarmonicCoxSurvivalAnalysis()).fit(train, Y_TRAIN)
        rows = pl.from_pandas(rows.assign(b=rows["b"].mask(rows.index % 5 == 0)))
    else:
        fitter = HarmonicCoxFitter() if kind == "fitter" else CoxPHFitter()
        fitted = fitter.fit(train.join(Y_TRAIN), "duration", "event", formula="b+age+site+smoker")
        options = {"X_train": train} if kind == "host" else {}
    evaluation.report(fitted, rows, Y, tmp_path / "r.html", times=5, **options)
    page = Page(tmp_path / "r.html")
    assert [page.row(c)[-1][0] == "!" for c in ("b", "age", "site", "smoker")] == [0, 1, 1, 0]
    assert page.row("b")[1] == ("!20%" if kind in ("DHA", "Cox") else "0%")
    assert f"{LEVEL}: 25%" in page.row("site")[2]
    assert page.row("smoker")[2] == "False: 70%\nTrue: 30%"


def test_a_flag_can_be_the_strongest_driver(tmp_path):
    train, rows = (pd.DataFrame({"high": table[NAME] > 0}) for table in (X_TRAIN, X))
    fitted = DHASurvivalAnalysis(layers="additive").fit(train, Y_TRAIN)
    evaluation.report(fitted, rows, Y, tmp_path / "r.html", times=5)
    assert "risk by high" in Page(tmp_path / "r.html").source


def test_competing_risks_entry_and_a_start_are_reported(tmp_path, request):
    x, (durations, events), _ = simulate.competing(1200, 0)
    y = outcome_frame(durations, events, (durations * 0.3).clip(max=1) * (x[:, 2] > 1))
    fitted = DHASurvivalAnalysis(layers="additive", n_causes=2).fit(x, y)
    scores = evaluation.report(fitted, x, y, tmp_path / "r.html", times=4, conditional_after=1)
    assert set(scores["cause"]) == {1, 2}
    assert "Risk of cause 2 by time 4" in Page(tmp_path / "r.html").source
    request.getfixturevalue("_undrawn")
    evaluation.report(fitted, x, y, tmp_path / "r.html", times=4, cause=2)
    assert "cause 1 by" not in Page(tmp_path / "r.html").source


def test_predictions_and_visits_get_the_sections_that_they_allow(model, tmp_path):
    survival = model.predict_survival_function(X, [6, 2], return_array=True)
    evaluation.report(survival, None, Y, tmp_path / "r.html", times=[6, 2])
    assert len(Page(tmp_path / "r.html").headings) == 5
    ends = np.ceil(Y["duration"])
    visits = pd.DataFrame({"lower": ends - 1, "upper": ends.where(Y["event"] > 0, np.inf)})
    scores = evaluation.report(model, X, visits, tmp_path / "r.html")
    assert list(scores["metric"]) == ["log_likelihood"]
    assert len(Page(tmp_path / "r.html").headings) == 4


@pytest.mark.usefixtures("_undrawn")
def test_a_late_horizon_is_flagged_and_a_failure_keeps_the_old_file(tmp_path):
    short = Y_TRAIN.assign(
        duration=Y_TRAIN["duration"].clip(upper=4),
        event=Y_TRAIN["event"] * (Y_TRAIN["duration"] <= 4),
    )
    fitted, path = DHASurvivalAnalysis(layers="additive").fit(X_TRAIN, short), tmp_path / "r.html"
    with pytest.warns(ExtrapolationWarning):
        evaluation.report(fitted, X, Y, path, times=8)
    before = path.read_text()
    assert "past the longest training follow-up" in before
    with pytest.raises(ValueError, match="follow-up in y ends"):
        evaluation.report(fitted, X, Y, path, times=99)
    assert (path.read_text(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.usefixtures("_undrawn")
def test_all_sections_share_one_censoring_model(model, tmp_path):
    with patch.object(_validation, "by_covariates", wraps=_validation.by_covariates) as fit:
        evaluation.report({"a": model, "b": model}, X, Y, tmp_path / "r.html", times=[2, 5])
    assert fit.call_count == 1


@pytest.mark.usefixtures("_undrawn")
def test_a_table_too_large_to_explain_still_gets_its_report(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "MOST_CELLS", X.size)
    evaluation.report(model, X, Y, tmp_path / "r.html", times=5)
    assert "Model would take long here" in Page(tmp_path / "r.html").source
