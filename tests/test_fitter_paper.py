"""The fitter's tables, tests and figures for a paper. R's numbers are from survival 3.5-3."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines.datasets import load_rossi, load_stanford_heart_transplants
from lifelines.exceptions import ConvergenceWarning, StatError
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from simulate import exponential, two_populations

from pycox_dha import HarmonicCoxFitter, load, plotting, save
from pycox_dha._fitter import _gamma_path

ROW = np.arange(432)
DF = load_rossi().assign(  # `d` in R
    entry=lambda df: df["week"] * (ROW % 4) // 5,
    site=ROW % 37,
    v=1 + ROW % 5 / 2,
    stage=np.array(["I", "II", "III"])[ROW * ROW // 7 % 3],
)
RATIOS = ["hazard_ratio", "lower", "upper"]


def fit(formula, df=DF, gamma=10, penalizer=0.0, l1_ratio=0.0, **options):
    model = HarmonicCoxFitter(gamma=gamma, penalizer=penalizer, l1_ratio=l1_ratio)
    return model.fit(df, "week", "arrest", formula=formula, **options)


def plain(formula, **options):
    return fit(formula, gamma=1, **options).unweighted_


def frame(x, outcome):
    return pd.DataFrame(x).add_prefix("x").assign(duration=outcome[0], event=outcome[1])


def with_rare_level():
    df = DF.copy()
    df.loc[df.index[df["arrest"] == 0][:8], "stage"] = "IV"
    with pytest.warns(ConvergenceWarning, match="no finite estimate"):
        return df, fit("stage + age", df)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_the_table_has_references_counts_and_the_summarys_numbers():
    fitter = fit("stage + age + fin")
    table = fitter.hazard_ratio_table()
    assert table["column"].tolist() == ["stage"] * 3 + ["age", "fin", "fin"]
    assert table["value"].tolist() == ["I", "II", "III", "per unit", "0", "1"]
    assert table["note"].tolist() == ["reference", "", "", "", "reference", ""]
    by_stage, by_fin = (DF.groupby(c)["arrest"].agg(["size", "sum"]) for c in ("stage", "fin"))
    expected = np.vstack([by_stage, [432, 114], by_fin])
    assert table[["n", "events"]].to_numpy().tolist() == expected.tolist()
    names = ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]
    assert_allclose(table.loc[[1, 2, 3, 5], [*RATIOS, "p"]], fitter.summary[names])
    assert_allclose(table.loc[0, RATIOS].astype(float), [1, np.nan, np.nan])


def test_an_interaction_a_reference_and_a_unit_against_r():
    table = plain("fin * stage + age").hazard_ratio_table(
        labels={"fin": "Aid"},
        value_labels={"fin": {0: "No", 1: "Yes"}},
        units={"age": (10, "years")},
        reference={"stage": "III"},
    )
    rows = table.set_index(["label", "value", "given"])
    keys = [("Aid", "Yes", "stage = III"), ("stage", "I", "Aid = No"), ("age", "per 10 years", "")]
    # summary(coxph(Surv(week, arrest) ~ fin * relevel(factor(stage), "III") + I(age / 10), d))
    expected = [
        [0.8012231970, 0.4332334124, 1.4817846294],
        [1.2112363907, 0.7083790038, 2.0710574232],
        [0.4909885913, 0.3256420813, 0.7402906769],
    ]
    assert_allclose(rows.loc[keys, RATIOS], expected, rtol=1e-6)
    assert rows.loc[keys, "n"].iloc[0] == len(DF.query("fin == 1 and stage == 'III'"))


@pytest.mark.parametrize(
    "formula",
    [
        "C(stage, contr.sum) * age",
        "C(stage, contr.helmert) * scale(age)",
        "C(stage, contr.poly) * I((age - 20) / 10)",
        "stage + stage:Q('age')",
    ],
)
def test_the_coding_changes_nothing(formula):
    assert_frame_equal(fit(formula).hazard_ratio_table(), fit("stage * age").hazard_ratio_table())


def test_the_formulas_own_reference_is_kept():
    table = fit("C(stage, contr.treatment('II')) + I(stage == 'I'):age").hazard_ratio_table("stage")
    assert table["note"].tolist() == ["", "reference", ""]
    table = fit("I(stage == 'III')").hazard_ratio_table()
    assert table["note"].tolist() == ["reference", "1 by the formula", ""]


@pytest.mark.parametrize("term", ["bs(age, df=3)", "np.log(age)", "age + I(age * age)", "I(1/age)"])
def test_a_curve_is_shown_at_values_and_agrees_with_predictions(term):
    fitter = fit(f"{term} + fin")
    table = fitter.hazard_ratio_table("age")
    assert table["value"].tolist() == ["19", "20", "23", "27", "34"]
    assert table["n"].isna().all()
    risks = fitter.predict_partial_hazard(pd.DataFrame({"age": [19, 20, 23, 27, 34], "fin": 0}))
    assert_allclose(table["hazard_ratio"], risks / risks[2])
    chosen = fitter.hazard_ratio_table("age", values={"age": [27, 20, 23]}, units={"age": "years"})
    assert chosen["value"].tolist() == ["20 years", "23 years", "27 years"]
    assert_allclose(chosen["hazard_ratio"], risks[1:4] / risks[3])
    with pytest.raises(ValueError, match="no ratio per 10"):
        fitter.hazard_ratio_table(units={"age": 10})


def test_thresholds_booleans_and_numbered_categories_are_levels():
    df = DF.assign(mar=DF["mar"] > 0, k=ROW % 3 * 5)
    table = fit("I(age > 20.5) + I(age >= 30) + C(mar) + C(k)", df).hazard_ratio_table()
    ages = ["≤ 20.5", "> 20.5 and < 30", "≥ 30"]
    assert table["value"].tolist() == [*ages, "False", "True", "0", "5", "10"]
    expected = [*np.bincount(np.digitize(DF["age"], [20.5, 30])), 379, 53, 144, 144, 144]
    assert table["n"].tolist() == expected


def test_many_partners_are_varied_one_at_a_time():
    fitter = fit("age * (fin + race + wexp + mar + paro + stage)", gamma=1)
    table = fitter.hazard_ratio_table("age")
    assert len(table) == 1 + 5 + 2
    assert_allclose(table["hazard_ratio"][0], fitter.hazard_ratios_["age"])


def test_counts_give_the_results_of_repeated_rows():
    counts, formula = 1 + ROW % 3, "stage * fin + np.log(age)"
    counted, repeated = DF.assign(k=counts), DF.iloc[np.repeat(ROW, counts)]
    a = fit(formula, counted, frequency_col="k", strata="wexp")
    b = fit(formula, repeated, strata="wexp")
    assert_frame_equal(a.hazard_ratio_table(), b.hazard_ratio_table())
    assert_frame_equal(a.reweighting_test(counted), b.reweighting_test(repeated))
    for clock in ("km", "rank"):
        tables = a.proportional_hazard_test(counted, clock)
        assert_frame_equal(tables, b.proportional_hazard_test(repeated, clock))


def test_start_stop_rows_count_subjects():
    heart = load_stanford_heart_transplants()
    fitter = HarmonicCoxFitter().fit(heart, "stop", "event", entry_col="start", cluster_col="id")
    table = fitter.hazard_ratio_table(["age", "transplant"])
    groups = heart.groupby("transplant")
    assert table["n"].tolist() == [103, *groups["id"].nunique()]
    assert table["events"].tolist() == [75, *groups["event"].sum()]


def test_splitting_rows_changes_no_table():
    df, formula = DF.assign(id=ROW, entry=0.0), "stage + np.log(age)"
    halves = pd.concat([df.assign(week=df["week"] / 2, arrest=0), df.assign(entry=df["week"] / 2)])
    whole, split = fit(formula, df), fit(formula, halves, entry_col="entry", cluster_col="id")
    assert_frame_equal(whole.hazard_ratio_table(), split.hazard_ratio_table())
    assert_frame_equal(whole.reweighting_test(df), split.reweighting_test(halves))
    assert_frame_equal(whole.proportional_hazard_test(df), split.proportional_hazard_test(halves))


def test_held_and_zeroed_coefficients_get_no_interval():
    df, fitter = with_rare_level()
    row = fitter.hazard_ratio_table().iloc[3]
    assert row[["value", "n", "events", "note"]].tolist() == ["IV", 8, 0, "not estimable"]
    assert row[[*RATIOS, "p"]].isna().all()
    assert fitter.wald_test("stage").degrees_freedom == 2
    assert fitter.proportional_hazard_test(df)["df"].tolist() == [2, 1, 3]
    assert fitter.reweighting_test(df)["df"].tolist() == [1, 1, 0, 1, 3]
    assert np.isfinite(fitter.gamma_path(df, [10])["gain"]).all()
    table = fit("prio + paro", penalizer=0.03, l1_ratio=1).hazard_ratio_table()
    assert table["note"].tolist() == ["", "reference", "1 by the penalty"]
    assert table["lower"].notna().tolist() == [True, False, False]


def test_a_slope_keeps_its_precision_far_from_zero():
    far = fit("scale(age)", DF.assign(age=DF["age"] * 1e9 + 1e18))
    table = far.hazard_ratio_table(units={"age": 1e9})
    assert_allclose(table[RATIOS], fit("age").hazard_ratio_table()[RATIOS], rtol=1e-6)


@pytest.mark.parametrize("formula", [None, "band * fin + bs(age, df=3) + I(prio > 3)"])
def test_the_table_survives_saving(formula, tmp_path):
    df = DF.assign(band=pd.cut(DF["v"], 2)) if formula else load_rossi()
    fitter = fit(formula, df if formula else df.rename(columns={"fin": ("a", 1), "race": 7}))
    save(fitter, tmp_path / "model.dha")
    table = load(tmp_path / "model.dha").hazard_ratio_table()
    assert_frame_equal(table, fitter.hazard_ratio_table())
    assert table["n"].notna().sum() > 8


def test_a_file_of_format_1_gives_ratios_without_counts():
    fitter = load(Path(__file__).parent / "format-1" / "fitter.dha")
    table = fitter.hazard_ratio_table()
    assert table["note"].tolist() == ["needs values", "reference", "", ""]
    assert table["n"].isna().all()
    assert_allclose(table["hazard_ratio"][2:], fitter.hazard_ratios_.iloc[-2:])
    assert fitter.hazard_ratio_table("age", values={"age": [0, 1]})["p"].notna().sum() == 1
    assert "Events" not in [text.get_text() for text in plotting.plot_forest(fitter).texts]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "grade"}, "column 'grade', only 'age', 'stage'"),
        ({"labels": {"grade": "Grade"}}, "column 'grade', only 'age', 'stage'"),
        ({"reference": {"stage": "IV"}}, "no level 'IV'. The levels are 'I', 'II', 'III'"),
        ({"value_labels": {"stage": {1: "One"}}}, "no level 1. The levels are"),
        ({"values": {"age": ["old"]}}, "takes finite numbers"),
        ({"units": {"age": 0}}, "size other than 0"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit("stage + age").hazard_ratio_table(**options)


def test_wald_tests_against_car():
    fitter = plain("fin + poly(age, 2) + prio + stage")
    # Anova(coxph(Surv(week, arrest) ~ fin + poly(age, 2) + prio + stage, d), test = "Wald")
    found = [fitter.wald_test(column).test_statistic for column in ("fin", "age", "prio", "stage")]
    assert_allclose(found, [3.04252, 14.58709, 12.18057, 2.10399], rtol=1e-5)
    fitter = plain("fin * stage + age")
    # linearHypothesis(coxph(Surv(week, arrest) ~ fin * stage + age, d),
    #                  c("stageII", "stageIII", "fin:stageII", "fin:stageIII"))
    assert_allclose(fitter.wald_test("stage").test_statistic, 2.322045132, rtol=1e-6)
    assert fitter.wald_test(["stage", "fin"]).degrees_freedom == 5
    with pytest.raises(ValueError, match="only 'fin', 'age', 'stage'"):
        fitter.wald_test("stage[T.II]")


# cox.zph(coxph(Surv(week, arrest) ~ fin + poly(age, 2) + prio + stage, d), transform)
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("km", [0.0701646048, 5.46081257, 0.449817483, 2.49540983, 8.49625222]),
        ("rank", [1.41673791, 1.61414611, 1.58495856, 1.92146663, 6.10794263]),
        ("identity", [0.0118473427, 6.02276351, 0.359396276, 2.60946561, 9.09354086]),
        ("log", [0.132236697, 9.27230863, 0.0319760605, 1.85757185, 11.2800163]),
    ],
)
def test_proportional_hazards_against_r(transform, expected):
    table = fit("fin + poly(age, 2) + prio + stage").proportional_hazard_test(DF[::-1], transform)
    assert table["df"].to_dict() == {"fin": 1, "age": 2, "prio": 1, "stage": 2, "(global)": 6}
    assert_allclose(table["statistic"], expected, rtol=1e-6)


def test_proportional_hazards_under_a_design():
    options = {"entry_col": "entry", "strata": "wexp", "weights_col": "v", "cluster_col": "site"}
    fitter, doubled = fit("fin + age + stage", gamma=1, **options), DF.assign(v=2 * DF["v"])
    # cox.zph(coxph(Surv(entry, week, arrest) ~ fin + age + stage + strata(wexp), d, weights = v))
    found = fitter.proportional_hazard_test(DF, robust=False)["statistic"]
    assert_allclose(found, [0.950907002, 28.2955157, 4.96191623, 33.8345006], rtol=1e-6)
    assert_frame_equal(
        fitter.proportional_hazard_test(doubled), fitter.proportional_hazard_test(DF)
    )
    with pytest.raises(ValueError, match="training rows"):
        fitter.proportional_hazard_test(DF[:300])


def test_the_reweighting_test_keeps_its_size_and_finds_two_populations():
    tables = []
    for seed in range(60):
        df = frame(*exponential(300, seed))
        tables.append(HarmonicCoxFitter(gamma=10).fit(df).reweighting_test(df))
    means = pd.concat(tables).groupby(level=0).mean()
    assert_allclose(means["statistic"] / means["df"], 1, atol=0.4)
    df = frame(*two_populations(1000, 0)[:2])
    fitter = HarmonicCoxFitter(gamma=10).fit(df)
    table = fitter.reweighting_test(df)
    assert (table.loc[["x1", "x2", "(global)"], "p"] < 1e-4).all()
    assert_allclose(table["difference"][:-1], fitter.params_ - fitter.unweighted_.params_)
    with pytest.raises(StatError, match="nothing was reweighted"):
        fitter.unweighted_.reweighting_test(df)


def test_clustered_copies_add_no_evidence():
    df = frame(*two_populations(1000, 0)[:2]).assign(id=range(1000))
    copies = pd.concat([df] * 4)
    once, again = (
        HarmonicCoxFitter(gamma=10).fit(rows, cluster_col="id").reweighting_test(rows)
        for rows in (df, copies)
    )
    assert (again["statistic"] < 1.1 * once["statistic"]).all()


def test_the_gamma_path_says_yes_at_low_risk_only_where_the_truth_differs():
    df = frame(*two_populations(2000, 0)[:2])
    fitter = HarmonicCoxFitter().fit(df)
    path = fitter.gamma_path(df)
    assert_frame_equal(path, fitter.gamma_path(df))
    assert path.groupby("risk_group")["events"].nunique().eq(1).all()
    assert (path.query("gamma == 1")["gain"] == 0).all()
    assert (path.query("gamma > 1 and risk_group == 'low'")["lower"] > 0).all()
    assert (path.query("gamma > 1 and risk_group == 'high'")["upper"] < 0).all()
    df = frame(*exponential(2000))
    assert (HarmonicCoxFitter().fit(df).gamma_path(df)["lower"] <= 0).all()


def test_the_gamma_paths_gain_is_the_difference_in_held_out_scores(monkeypatch):
    first = ROW % 2 == 0
    monkeypatch.setattr(_gamma_path, "assign_folds", lambda *_: first.astype(int))
    formula, total = "age + prio", 0.0
    for test in (first, ~first):
        model = fit(formula, DF[~test], strata="fin")
        total += (model.score(DF[test]) - model.unweighted_.score(DF[test])) * test.sum()
    path = fit(formula, strata="fin").gamma_path(DF, [10], cv=2)
    assert_allclose(path["gain"].iloc[-1], total / 114, rtol=1e-3)


def test_copies_share_a_fold_and_counts_are_split():
    df = frame(*two_populations(600, 1)[:2])
    fitter, copies = HarmonicCoxFitter().fit(df), pd.concat([df] * 4)
    once = fitter.gamma_path(df, [10])["se"].iloc[-1]
    assert_allclose(fitter.gamma_path(copies, [10])["se"].iloc[-1], once, rtol=0.25)
    jittered = copies.assign(x1=copies["x1"] + np.linspace(0, 1e-3, len(copies)))
    grouped = fitter.gamma_path(jittered, [10], groups=copies.index)
    assert_allclose(grouped["se"].iloc[-1], once, rtol=0.25)
    counted = df.assign(k=4)
    path = HarmonicCoxFitter().fit(counted, frequency_col="k").gamma_path(counted, [10])
    assert_allclose(path["se"].iloc[-1], once / 2, rtol=0.25)
    with pytest.raises(ValueError, match=r"cv=5 needs as many .* there are 2"):
        fitter.gamma_path(df, groups=df.index % 2)


@pytest.mark.parametrize("unweighted", [False, True])
def test_the_forest_plot_shows_the_table_and_all_its_text(unweighted):
    fitter, long = with_rare_level()[1], "_a very long name, with $\\oops$ in it, " * 3
    options = {"labels": {"stage": long}, "units": {"age": (10, "years")}}
    ax = plotting.plot_forest(fitter, unweighted=unweighted, **options)
    table = fitter.hazard_ratio_table(**options).dropna(subset="lower")
    ends = np.array(ax.containers[-1].lines[2][0].get_segments())[..., 0]
    assert_allclose(ends, table[["lower", "upper"]])
    assert (len(ax.containers), ax.get_xscale()) == (1 + unweighted, "log")
    texts = [text.get_text().replace("\n", " ") for text in ax.texts]
    ratio = "{:.2f} ({:.2f}\N{EN DASH}{:.2f})".format(*table[RATIOS].iloc[-1])
    assert {long.strip(), "age, per 10 years", "Reference", "Not estimable", ratio} <= set(texts)
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert all(box.count_overlaps([*boxes, ax.bbox]) == 1 for box in boxes)
    assert all(ax.figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_coefficients_are_drawn_under_readable_names():
    ax = plotting.plot_hazard_ratios(fit("C(stage) + np.log(age) + fin"))
    expected = ["stage: II vs I", "stage: III vs I", "np.log(age)", "fin"]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == expected


def test_the_gamma_path_is_drawn_by_group():
    path = fit("age + prio").gamma_path(DF, [3, 10])
    ax = plotting.plot_gamma_path(path)
    assert_allclose(
        np.concatenate([c.lines[0].get_ydata() for c in ax.containers]).astype(float), path["gain"]
    )
    assert ax.get_legend().get_texts()[-1].get_text() == "Everyone\n114 events"
