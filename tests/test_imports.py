"""What a new process imports, and needs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulate
from adapters import EstimatorDeepSurv, EstimatorLinear, Lifelines

from pycox_dha import DHASurvivalAnalysis, save


def run(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.mark.parametrize(
    ("names", "absent"),
    [
        ("DHA, HarmonicCoxPH", {"lifelines", "sksurv"}),
        ("DHASurvivalAnalysis, HarmonicCoxSurvivalAnalysis, save, load", {"torch", "lifelines"}),
    ],
)
def test_one_interface_does_not_import_anothers_host(names, absent):
    modules = run(f"import sys; from pycox_dha import {names}; print(*sys.modules)").split()
    assert not absent & set(modules)


def test_saved_models_predict_and_an_additive_one_fits_without_torch(tmp_path):
    x, target = simulate.exponential(400)
    X = pd.DataFrame(x).add_prefix("x")
    models = [
        kind().fit(X, *target).model for kind in (Lifelines, EstimatorLinear, EstimatorDeepSurv)
    ]
    models.append(DHASurvivalAnalysis(layers=("trees", "net"), random_state=0).fit(X, target))
    assert models[-1].layers_["kept"]["net"]
    for k, model in enumerate(models):
        save(model, tmp_path / f"{k}.dha")
    X.assign(duration=target[0], event=target[1]).to_pickle(tmp_path / "rows")
    code = f"""
import sys, numpy, pandas, pycox_dha
rows = pandas.read_pickle("rows")
numpy.save("risks", [pycox_dha.load(f"{{k}}.dha").predict_risk_interval(rows, 5) for k in range(4)])
for name in ("dha_estimator", "deep_estimator", "fitter"):
    pycox_dha.load({str(Path(__file__).parent / "format-1")!r} + f"/{{name}}.dha")
pycox_dha.DHASurvivalAnalysis(layers="additive").fit(rows.iloc[:, :3], rows.iloc[:, 3:])
print(*sys.modules)
"""
    assert not {"torch", "pycox"} & set(run(code, cwd=tmp_path).split())
    expected = [model.predict_risk_interval(X, 5) for model in models]
    np.testing.assert_allclose(np.load(tmp_path / "risks.npy"), expected, atol=1e-9)


def test_pycox_is_imported_where_it_is_installed_read_only(tmp_path):
    code = """
import pathlib
make = pathlib.Path.mkdir
def refuse(path, *args, **options):
    if path.parts[-3:] == ("pycox", "datasets", "data"):
        raise PermissionError(path)
    make(path, *args, **options)
pathlib.Path.mkdir = refuse
from pycox_dha import DHA, datasets
print(datasets.gbsg.path)
"""
    env = {k: v for k, v in os.environ.items() if k != "PYCOX_DATA_DIR"} | {"HOME": str(tmp_path)}
    assert run(code, env=env).strip() == str(tmp_path / ".cache" / "pycox" / "gbsg.feather")
