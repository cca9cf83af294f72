"""`fit`, `predict` and `report`, as a user calls them."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pycox_dha
from pycox_dha import DHASurvivalAnalysis, HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis
from pycox_dha.__main__ import main

CUTOFF = pd.Timestamp("2024-12-31")
DATES = "--start start --end end --cutoff 2024-12-31 --id id"
FIT = "fit rows.csv --model cox --output m.dha"
PREDICT = "predict m.dha rows.csv --horizon 90 --output out.csv"
AS_OF = f"{PREDICT} --as-of 2024-12-31"
COVARIATES = ["x", "shop"]
pytestmark = pytest.mark.filterwarnings("ignore::pycox_dha.ExtrapolationWarning")


def customers(n):
    """Return an export, whose hazard falls with tenure, and each row's true 90-day risk."""
    rng = np.random.default_rng(0)
    x, shop, tenure = rng.normal(size=n), rng.choice(["01", "1", "2"], n), rng.integers(1, 1000, n)
    rate = np.exp(x.round(2) / 2 + (shop == "01")) / 900
    days = np.ceil(rng.exponential(size=n) ** (1 / 0.7) / rate).clip(max=2000)
    start = pd.Series(CUTOFF - pd.to_timedelta(tenure, "D"))
    end = (start + pd.to_timedelta(days, "D")).where(days <= tenure)
    columns = {"id": [f"{i:06}" for i in range(n)], "x": x.round(2), "shop": shop}
    truth = -np.expm1((rate * tenure) ** 0.7 - (rate * (tenure + 90)) ** 0.7)
    return pd.DataFrame(columns | {"start": start, "end": end}), truth


def durations(rows):
    days = (rows["end"].fillna(CUTOFF) - rows["start"]).dt.days
    return rows.drop(columns=["start", "end"]).assign(days=days, gone=rows["end"].notna() * 1)


def run(line, rows=None):
    if rows is not None:
        rows.to_csv("rows.csv", index=False)
    main(shlex.split(line))
    return pd.read_csv("out.csv", dtype={"id": str}) if "out.csv" in line else None


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows():
    return customers(400)[0]


@pytest.fixture
def risks(rows):
    """Fit `m.dha` to `rows.csv`, and return its predictions there."""
    run(f"{FIT} {DATES}", rows)
    return run(AS_OF)


@pytest.fixture
def error(capsys):
    def error(line, rows=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(line, rows)
        assert stop.value.code == 1
        return capsys.readouterr().err.partition("Error: ")[2]

    return error


def test_the_three_calls_agree_with_python(rows, capsys):
    table = durations(rows).rename(columns={"id": "person"}).assign(signed="2024-01-31")
    table.to_parquet("new.parquet")
    run("fit rows.csv --duration days --event gone --output m.dha", table)
    assert "'person' looks like an id" in capsys.readouterr().err
    run("predict m.dha new.parquet --id person --horizon 90 --output risks.parquet")
    model = DHASurvivalAnalysis(random_state=0).fit(rows[COVARIATES], (table.days, table.gone))
    expected = pd.DataFrame({"person": rows["id"], "risk_90": model.predict_risk(rows, 90)})
    pd.testing.assert_frame_equal(pd.read_parquet("risks.parquet"), expected, atol=1e-7)
    assert list(pycox_dha.load("m.dha").feature_names_in_) == COVARIATES
    run("report m.dha rows.csv --horizon 90 --output report.html")
    assert "Time 90" in Path("report.html").read_text(encoding="utf-8")


def test_risks_are_given_the_tenure_and_only_for_active_rows(rows, risks):
    active, model = rows["end"].isna(), pycox_dha.load("m.dha")
    tenure = (CUTOFF - rows["start"]).dt.days
    expected = model.predict_risk_interval(rows, 90, 0.8, conditional_after=tenure)
    assert list(risks["id"]) == list(rows["id"])
    np.testing.assert_array_equal(risks["risk_90"].notna(), active)
    found = run(f"{PREDICT} --tenure t --level 0.8", rows.assign(t=tenure))[active]
    assert list(found) == ["id", "risk_90", "risk_90_lower", "risk_90_upper"]
    np.testing.assert_allclose(found.iloc[:, 1:], np.hstack(expected)[active])
    np.testing.assert_allclose(risks["risk_90"][active], found["risk_90"])
    earlier = run(f"{PREDICT} --as-of 2024-01-01")["risk_90"].notna()
    assert earlier.equals((rows["start"] <= "2024-01-01") & ~(rows["end"] <= "2024-01-01"))


def test_an_export_without_early_leavers_is_refused_and_then_gives_the_true_risk(error):
    rows, truth = customers(12_000)
    kept = ~(rows["end"] < "2024-01-01")
    assert "--observed-from" in error(f"{FIT} {DATES}", rows[kept])
    run(f"{FIT} {DATES} --observed-from 2024-01-01")
    assert run(AS_OF)["risk_90"].mean() == pytest.approx(truth[rows.end.isna()].mean(), rel=0.05)


def test_what_lies_past_the_cutoff_is_not_learnt(rows, capsys):
    fit = f"{FIT} {DATES} --cutoff 2024-06-30"
    run(
        f"{fit} --cause why",
        rows.assign(
            why=(rows["end"] > "2024-06-30")
            .map({True: "new", False: "old"})
            .where(rows["end"].notna())
        ),
    )
    assert capsys.readouterr().err.count("after the cut-off") == 2
    whole, then = pycox_dha.load("m.dha"), rows[rows["start"] <= "2024-06-30"]
    run(fit, then.assign(end=then["end"].where(then["end"] <= "2024-06-30")))
    pd.testing.assert_series_equal(pycox_dha.load("m.dha").coef_, whole.coef_)
    run(f"{fit} --cutoff 2025-06-30", rows)
    assert "No row ends between" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("%d/%m/%Y", ""),
        ("%m/%d/%Y 11:30 PM", ""),
        ("%d.%m.%Y 23:30", ""),
        ("%Y/%m/%d", ""),
        ("%Y%m%d", ""),
        ("%d%b%Y", ""),
        ("%B %d, %Y", ""),
        ("%Y-%m-%dT23:30:00Z", ""),
        ("%Y-%m-%d 00:30:00+09:00", "--time-zone Asia/Tokyo"),
        ("%Y-%m-%d 23:30", "--time-zone Asia/Tokyo"),
        ("%y|%d|%m", "--date-format %y|%d|%m"),
    ],
)
def test_dates_read_the_same_however_written(pattern, options, rows, risks):
    written = rows.assign(**{name: rows[name].dt.strftime(pattern) for name in ("start", "end")})
    pd.testing.assert_frame_equal(run(f"{AS_OF} {options}", written), risks)


@pytest.mark.parametrize("given", ["%d/%m/%Y", "'%d/%m/%Y %H:%M'"])
def test_one_date_format_serves_columns_with_and_without_a_time(given, rows, risks):
    start, end = rows["start"].dt.strftime("%d/%m/%Y 09:12"), rows["end"].dt.strftime("%d/%m/%Y")
    found = run(f"{AS_OF} --date-format {given}", rows.assign(start=start, end=end))
    pd.testing.assert_frame_equal(found, risks)


def test_chunks_and_formats_change_nothing(rows, risks, monkeypatch, capsys):
    # The first chunks have no day past 12, no end, and only a shop that looks like a number.
    order = np.lexsort([rows["shop"], rows["end"].notna(), rows["start"].dt.day > 12])
    written = rows.assign(start=rows["start"].dt.strftime("%d/%m/%Y")).iloc[order]
    monkeypatch.setattr("pycox_dha._cli.reading.CHUNK_ROWS", 23)
    capsys.readouterr()
    pd.testing.assert_frame_equal(run(AS_OF, written).set_axis(order).sort_index(), risks)
    assert capsys.readouterr().err.count("training follow-up") == 1
    typed = rows.astype({"shop": "category"}).assign(end=rows["end"].dt.tz_localize("Asia/Tokyo"))
    typed.to_parquet("rows.parquet", row_group_size=50)
    line = f"{AS_OF} --time-zone Asia/Tokyo".replace("rows.csv", "rows.parquet")
    pd.testing.assert_frame_equal(run(line), risks)
    forever = rows.assign(end=rows["end"].dt.strftime("%F").fillna("9999-12-31"))
    pd.testing.assert_frame_equal(run(AS_OF, forever), risks)
    tenure = (CUTOFF - rows["start"]).dt.days
    pd.testing.assert_frame_equal(run(f"{PREDICT} --tenure t", forever.assign(t=tenure)), risks)


def test_ids_are_kept_as_written_but_never_run(rows, risks):
    kept, formulas = ["007", "1e3", "NA", "-12", 'a,"b"\nc', " d "], ["=1+1", "@a", "-a", " +a"]
    run(f"{AS_OF} --id =id", rows[:10].assign(**{"=id": kept + formulas}))
    found = pd.read_csv("out.csv", dtype=str, na_filter=False)["'=id"]
    assert list(found) == kept + [f"'{text}" for text in formulas]


def test_causes_keep_their_labels(rows, error):
    why = np.where(rows["end"].isna(), "active", np.where(rows.index % 2, "price", "moved"))
    assert "takes one cause" in error(f"{FIT} {DATES} --cause why", rows.assign(why=why))
    run(f"fit rows.csv {DATES} --cause why --unit weeks --output m.dha")
    found = run(f"{AS_OF} --horizon 4.5").dropna()
    assert list(found)[4:] == ["risk_4.5", "risk_4.5_moved", "risk_4.5_price"]
    active, weeks = rows.loc[found.index], (CUTOFF - rows["start"][found.index]).dt.days / 7
    expected = pycox_dha.load("m.dha").predict_risk(active, 4.5, cause=2, conditional_after=weeks)
    np.testing.assert_allclose(found["risk_4.5_price"], expected, rtol=1e-5)
    pd.testing.assert_frame_equal(
        run(f"{AS_OF} --horizon 4.5 --intervals").dropna()[[*found]], found
    )
    line = "report m.dha rows.csv --cutoff 2024-12-31 --output r.html"
    assert "the model's causes are" in error(line, rows.assign(why=np.char.add(why, "s")))


@pytest.mark.parametrize("form", ["labels", "bounds", "entry and weights", "frequency"])
def test_each_outcome_reaches_the_model(form, rows, monkeypatch):
    table, fit, given = durations(rows), HarmonicCoxSurvivalAnalysis.fit, []
    days, gone, counts = table.pop("days"), table.pop("gone"), 1 + rows.index % 3
    y, options = (
        pd.DataFrame({"duration": days, "event": gone}),
        "--duration duration --event event",
    )
    if form == "bounds":
        y = pd.DataFrame({"lower": days // 30 * 30, "upper": days // 30 * 30 + 30.0})
        y["upper"], options = y["upper"].where(gone > 0, np.inf), "--lower lower --upper upper"
    elif form == "entry and weights":
        y = y.assign(entry=(rows.index % 2) / 2, weights=counts)
        options += " --entry entry --weights weights"
    table = table.join(y.replace(np.inf, np.nan))
    if form == "labels":
        table["event"], options = gone.map({0: "Active", 1: "left"}), f"{options} --censored active"
    elif form == "frequency":
        table["n"], y, options = counts, y.loc[y.index.repeat(counts)], f"{options} --frequency n"

    def record(model, X, outcome, groups):
        given.append(pd.DataFrame(outcome.as_columns()))
        return fit(model, X, (outcome.exits, outcome.events))

    monkeypatch.setattr(HarmonicCoxSurvivalAnalysis, "fit", record)
    run(f"{FIT} --drop id {options}", table)
    np.testing.assert_array_equal(given[0][list(y)], y)
    assert list(pycox_dha.load("m.dha").feature_names_in_) == COVARIATES


def test_models_saved_from_python_are_taken(rows, error):
    table = durations(rows).assign(site=rows.index % 2, vip=rows.index % 3 == 0)
    fitter = HarmonicCoxFitter().fit(table, "days", "gone", formula="x + shop + vip", strata="site")
    pycox_dha.save(fitter, "m.dha")
    np.testing.assert_allclose(run(PREDICT, table)["risk_90"], fitter.predict_risk(table, 90))
    assert run(f"{PREDICT} --tenure days")["risk_90"].isna().equals(table["gone"] > 0)
    assert "'x' is empty in row 5" in error(PREDICT, table.assign(x=table["x"].drop(3)))
    X = table[["x", "site"]].to_numpy()
    pycox_dha.save(model := HarmonicCoxSurvivalAnalysis().fit(X, (table.days, table.gone)), "m.dha")
    assert "--columns" in error(PREDICT, table)
    found = run(f"{PREDICT} --columns x site")
    np.testing.assert_allclose(found["risk_90"], model.predict_risk(X, 90))
    report = "report m.dha rows.csv --output r.html --horizon 90 --columns x site"
    assert "Name one outcome" in error(report)
    run(f"{report} --duration days --event gone")
    assert "Time 90" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"start": "03/04/2020"}, "", "'start' holds '03/04/2020' in row 2, and no date"),
        ({"end": lambda r: r.end.mask(r.index == 5, "2001-01-01")}, "", "row 7, which is before"),
        ({"start": lambda r: ["13/01/2020", "01/13/2020"] * 200}, "", "'01/13/2020' in row 3"),
        ({"start": "01/02/20"}, "", "--date-format"),
        ({"start": "2020-01-01T00:00+01:00"}, "", "--time-zone"),
        ({"status": lambda r: np.where(r.end.isna(), "on", "off")}, "", "'status' seems to give"),
        ({"months": lambda r: durations(r).days // 30}, "", "'months' seems to give"),
        ({"e": lambda r: r.end.notna() + 1}, "--event e", "--censored 1"),
        ({"e": 1}, "--event e", "that row has no end"),
        ({"why": ""}, "--cause why", "Give it a cause"),
        ({}, "--cutoff 03/04/2024", "neither a date"),
        ({}, "--duration x", "Name one outcome"),
        ({}, "--columns x end", "has a role"),
        ({}, "--output rows.csv", "overwritten"),
        ({}, "--output absent/m.dha", "folder"),
    ],
)
def test_fit_names_what_is_wrong(change, options, message, rows, error):
    assert message in error(f"{FIT} {DATES} {options}", rows.assign(**change))
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]


def test_a_failed_prediction_leaves_the_earlier_file(rows, risks, error, monkeypatch):
    monkeypatch.setattr("pycox_dha._cli.reading.CHUNK_ROWS", 100)
    before = {path: path.read_bytes() for path in (Path("out.csv"), Path("m.dha"))}
    late = rows.assign(end=None, x=rows["x"].astype(object).mask(rows.index == 399, "many"))
    assert "'x' holds 'many' in row 401" in error(AS_OF, late)
    assert "--as-of" in error(PREDICT)
    assert "overwritten" in error(f"{AS_OF} --output ./m.dha")
    assert "must end in" in error(f"{AS_OF} --output out.xlsx")
    assert {p: p.read_bytes() for p in Path().iterdir() if p.name != "rows.csv"} == before


def test_predict_imports_no_host(risks):
    code = "import sys; from pycox_dha.__main__ import main; main(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, *shlex.split(AS_OF)],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "400 rows" in done.stderr
    assert not {"torch", "sklearn", "lifelines", "matplotlib"} & set(done.stdout.split())


def test_labels_that_were_not_named_are_neither_events_nor_censoring(rows, error):
    table = durations(rows).assign(gone=lambda t: t["gone"].map({0: "Alive", 1: "Dead"}))
    fit, gaps = (
        f"{FIT} --duration days --id id --censored Alive",
        table["gone"].mask(table.index == 5),
    )
    assert "is empty in row 7" in error(f"{fit} --cause gone", table.assign(gone=gaps))
    run(f"{fit} --event gone", table)
    renamed = table.replace("Alive", "Ongoing")
    assert "in training an event was 'Dead'" in error(f"{PREDICT} --tenure days", renamed)
    assert run(f"{PREDICT} --tenure days --censored Ongoing")["risk_90"].count() > 100


def test_an_end_may_be_the_last_contact(rows, risks, error):
    clinical = rows.assign(dead=rows["end"].notna(), end=rows["end"].fillna(CUTOFF))
    assert "name the --event column" in error(f"{FIT} {DATES}", clinical)
    run(f"{FIT} {DATES} --event dead")
    assert "--last-contact" in error(f"{PREDICT} --as-of 2025-06-01")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", dtype={"id": str}), risks)
    pd.testing.assert_frame_equal(run(f"{PREDICT} --as-of 2025-06-01 --last-contact"), risks)


def test_ids_keep_their_digits_and_far_years_are_no_end(rows, risks):
    ends = rows["end"].dt.strftime("%d%b%Y").fillna("31DEC9999")
    pd.testing.assert_frame_equal(run(AS_OF, rows.assign(end=ends)), risks)
    for first, ids in {
        "44000000000": 44e9 + np.arange(400),
        "00000000-0000-0000-0000-000000000000": [
            bytes([0] * 14) + i.to_bytes(2) for i in range(400)
        ],
    }.items():
        column = pa.array(ids, pa.binary(16) if "-" in first else None)
        pq.write_table(pa.Table.from_pandas(rows).set_column(0, "id", column), "rows.parquet")
        assert run(AS_OF.replace("rows.csv", "rows.parquet"))["id"][0] == first
