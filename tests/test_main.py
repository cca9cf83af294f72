import re
import runpy
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from pycox_dha import datasets
from pycox_dha.__main__ import main
from pycox_dha._cli import demo
from pycox_dha._cli.arguments import parse
from pycox_dha._cli.dataset import load_dataset


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    columns = {"=1+1": x, "plan": rng.choice(["@a", "b"], 300), "msno": np.arange(300) // 2}
    days, stayed = np.ceil(rng.exponential(50 * np.exp(-x))), rng.random(300) < 0.3
    return pd.DataFrame(columns | {"duration": days, "event": 1 - stayed})


@pytest.fixture(scope="module")
def found():
    return demo.study()


@pytest.fixture
def run_demo(capsys, monkeypatch):
    def run_demo(found):
        monkeypatch.setattr(demo, "study", lambda: found)
        main([])
        printed = capsys.readouterr()
        assert not printed.err
        assert max(map(len, printed.out.splitlines())) <= 96
        return " ".join(printed.out.split())

    return run_demo


def test_the_demo_finds_the_known_fading_of_the_karnofsky_score(found):
    dha, cox = (found.hazard_ratio(name, [7, 180]) for name in ("DHA", "Cox"))
    (early, late), (constant, same) = dha["value"], cox["value"]
    assert early > constant > late > 1
    assert early > 2.5 * late
    assert constant == pytest.approx(same)
    assert constant == pytest.approx(np.exp(0.0328 * 40), rel=0.02)  # lifelines' coefficient
    assert found.schoenfeld_p < 0.001
    assert list(found.importance["column"][:2]) == ["Karnofsky score", "Cell type"]


def test_the_demo_prints_what_it_found_and_writes_nothing(found, run_demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = run_demo(found)
    assert "137 patients, 128 deaths" in text
    assert "DHA's ratio falls" in text
    assert "excludes 1 on days 7, 30 and 90." in text
    assert "the Schoenfeld test rejects" in text
    assert "above 0 for columns Karnofsky score and Cell type." in text
    risk = found.models["DHA"].predict_risk(found.patients, 90)
    assert re.search(rf"By day 90 {risk[0]:.0%} \(.*?\) {risk[1]:.0%} \(", text)
    means = found.scores.query("metric == 'brier' and time == 30").set_index("model")["mean"]
    assert f"Brier score, day 30 {means['DHA']:.3f} {means['Cox']:.3f}" in text
    assert not list(tmp_path.iterdir())


def test_the_demos_words_follow_its_results(found, run_demo):
    # With every difference clearly above 0, DHA has the better C and the worse Brier score.
    scores = found.scores.assign(difference_lower=0.01, difference_upper=0.02)
    scores.loc[(scores["metric"] == "uno_c") & (scores["time"] == 30), "difference_lower"] = -0.01
    importance = found.importance.assign(lower=-1.0)
    text = run_demo(replace(found, scores=scores, importance=importance, schoenfeld_p=0.4))
    assert "1 could be chance. The interval favours DHA in 2 and Cox in 3." in text
    assert "above 0 for no column." in text
    assert "does not reject (p = 0.4)" in text


def test_the_overview_is_drawn_from_the_demo(found):
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "images" / "overview.py"))
    figure = script["draw"](found)
    drawn = figure.axes[0].lines[0]
    np.testing.assert_allclose(
        drawn.get_ydata(), found.hazard_ratio("DHA", drawn.get_xdata())["value"]
    )
    plt.close(figure)


def test_any_option_compares_on_flchain_at_round_horizons(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["--seed", "0"])
    printed = capsys.readouterr()
    assert "FLCHAIN: 7,874 rows, 8 covariates" in printed.out
    assert "Categories: 'flc.grp', 'mgus', 'sample.yr', 'sex'" in printed.out
    assert re.search(r"dha +cox\n", printed.out)
    assert "it/s" in printed.err or "epoch" in printed.err
    for name, low, high in [("C-index", 0.74, 0.85), ("Brier score", 0.04, 0.14)]:
        lines = [line for line in printed.out.splitlines() if line.startswith(name)]
        scores = np.array([re.findall(r"(0\.\d+) \(", line) for line in lines], dtype=float)
        assert scores.shape == (3, 2)
        assert [int(re.search(r" at (\S+)", line)[1]) for line in lines] == [940, 2100, 3200]
        assert ((low < scores) & (scores < high)).all()  # the cause of death would lift C past 0.9
    assert not list(tmp_path.iterdir())


def test_a_file_is_held_out_and_reported(rows, tmp_path):
    rows.rename(columns={"duration": "days"}).to_csv(tmp_path / "rows.csv", index=False)
    folder = tmp_path / "new" / "report"
    arguments = ["--duration", "days", "--id", "msno", "--models", "harmonic-dha", "deepsurv"]
    main(["--dataset", str(tmp_path / "rows.csv"), "--output", str(folder), *arguments])
    assert {path.name for path in folder.iterdir()} == {
        "scores.csv", "calibration.csv", "calibration.png", "harmonic-dha-survival.png",
        "harmonic-dha-hazard.png", "deepsurv-survival.png",
    }  # fmt: skip
    scores = pd.read_csv(folder / "scores.csv")
    assert scores.query("metric == 'uno_c'").groupby("model")["value"].mean().min() > 0.62
    assert not any(re.search("[=@]", path.read_text()) for path in folder.glob("*.csv"))


def test_folds_give_tests_and_risk_groups(rows, tmp_path, capsys):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["--folds", "2", "--models", "cox", "harmonic-cox", "forest"]
    main(["--dataset", str(tmp_path / "rows.csv"), "--output", str(tmp_path), *arguments])
    summary = pd.read_csv(tmp_path / "summary.csv").query("metric == 'integrated_brier'")
    assert list(summary["model"]) == ["cox", "harmonic-cox", "forest"]
    assert f"p={summary['p_value'].iloc[2]:.3f}" in capsys.readouterr().out
    assert summary["time"].iloc[0] % 1 == 0
    assert pd.read_csv(tmp_path / "risk-groups.csv")["risk_group"].iloc[0] == "0-10%"


def test_kkbox_loses_the_columns_that_give_the_outcome_away(rows, monkeypatch):
    monkeypatch.setattr(datasets.kkbox, "read_df", lambda: rows.assign(censor_duration=999))
    X, target, subjects = load_dataset(parse(["--dataset", "kkbox"]))
    assert list(X) == ["=1+1", "plan"]
    np.testing.assert_array_equal(subjects, rows["msno"])
    np.testing.assert_array_equal(target.durations, rows["duration"])


def test_a_pycox_set_is_read_with_its_own_column_names(pycox_cache):
    pycox_cache("nwtco")
    X, target, _ = load_dataset(parse(["--dataset", "nwtco"]))
    assert (len(X), target.events.sum()) == (4028, 571)
    assert not {"rel", "edrel"} & set(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "absent"], "neither a file nor one of"),
        (["--dataset", "rows.csv", "--event", "churn"], "'churn' is missing"),
        (["--dataset", "rows.csv", "--duration", "=1+1"], "=1+1 is negative"),
        (["--dataset", "rows.csv", "--output", "rows.csv"], "exists"),
        (["--dataset", "named.csv"], "looks like an id"),
        (["--models", "svm"], "invalid choice"),
        (["--folds", "1"], "at least 2"),
    ],
)
def test_mistakes_end_with_a_message(arguments, message, rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows.to_csv("rows.csv", index=False)
    rows.assign(name=[f"person {i}" for i in rows.index]).to_csv("named.csv", index=False)
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code
    assert message in capsys.readouterr().err


PLAIN = "dose,plan,duration,event\n0.5,caf\u00e9,1200.5,1\n,basic,30,0\n2,caf\u00e9,7,1\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *arguments, encoding="utf-8"):
        (tmp_path / "rows.csv").write_text(text, encoding=encoding)
        return load_dataset(parse(["--dataset", str(tmp_path / "rows.csv"), *arguments]))

    return load


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("\ufeff" + PLAIN, []),
        (PLAIN.replace(",", " , "), []),
        (PLAIN.replace("\n", ",,\n") + ",,,,,\n", []),
        (PLAIN.replace("\u00e9", "e\u0301", 1), []),
        (PLAIN.replace(",", "\t"), ["--separator", r"\t"]),
        (PLAIN.replace(",", ";").replace(".", ","), []),
        ("sep=|\r\n" + PLAIN.replace(",", "|").replace("\n", "\r\n"), []),
        ("Export, by event\nevent,all,,\n\n" + PLAIN.replace("event", "Event") + "  \n", []),
        (
            PLAIN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
            ["--separator", ";", "--decimal", ",", "--thousands", "."],
        ),
    ],
)
def test_a_file_reads_the_same_in_other_notations(text, arguments, load):
    X, target, _ = load(text, *arguments)
    expected = pd.DataFrame({"dose": [0.5, np.nan, 2], "plan": ["caf\u00e9", "basic", "caf\u00e9"]})
    pd.testing.assert_frame_equal(X, expected)
    assert (list(target.durations), list(target.events)) == ([1200.5, 30, 7], [1, 0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace(",", ":"), "--separator"),
        (PLAIN.replace("dose", ""), "Column 1 has values but no name"),
        (PLAIN.replace("dose,", ""), "3 column names, but 4 fields in row 2"),
        (PLAIN.replace("dose", "event"), "'event' appears more than once"),
        (PLAIN.replace("dose", "entry"), "delayed entry"),
        (PLAIN.replace("1200.5", '"1,200.5"'), "holds '1,200.5' in row 2.* --thousands"),
        (PLAIN.replace(",", ";").replace("0.5", "").replace("120", "1.200"), "decimals or for"),
        (PLAIN.replace("0.5,", "\n \nabout 1,", 1) + "3,basic,2,1\n", "'about 1' in row 4"),
        (PLAIN.replace(",1\n", ',"1\n', 1), "Row 2 .* never closed"),
        ("", "is empty"),
        ("PK\3\4", "Save the table as CSV"),
        (PLAIN.partition("\n")[0], "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(text, message, load):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_levels_that_differ_only_in_case_are_pointed_out(load):
    with pytest.warns(UserWarning, match="'basic', 'Basic' as different values"):
        load(PLAIN + "1,Basic,9,0\n")


def test_another_encoding_is_read_from_its_mark_or_its_option(load):
    assert load(PLAIN, encoding="utf-16")[0]["plan"][0] == "caf\u00e9"
    assert load(PLAIN, "--encoding", "cp1252", encoding="cp1252")[0]["plan"][0] == "caf\u00e9"
    for encoding in ("cp1252", "utf-16-le"):
        with pytest.raises(ValueError, match="--encoding"):
            load(PLAIN, encoding=encoding)
