import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
import simulate
import torch
from sklearn.exceptions import NotFittedError
from torch import nn

from pycox_dha import (
    DHA,
    DHASurvivalAnalysis,
    HarmonicCoxFitter,
    HarmonicCoxPH,
    HarmonicCoxSurvivalAnalysis,
    load,
    save,
)
from pycox_dha.nets import ConcatNet, SequenceEncoder, TwoTowerNet

FORMAT_1 = Path(__file__).parent / "format-1"
ARRAY, (DURATIONS, CAUSES), _ = simulate.competing(200, 0)
NUMBERS = pd.DataFrame(ARRAY, columns=["age", 2, ("lab", "a")])
TABLE = pd.DataFrame(
    {"age": ARRAY[:, 0].astype(float), "stage": np.resize(["I", "II", "$x$"], 200)}
)
GAPS = TABLE.mask(np.arange(400).reshape(200, 2) % 13 == 3)
Y = pd.DataFrame({"duration": DURATIONS.round(), "event": CAUSES > 0})
Y_CAUSES = Y.assign(event=CAUSES, entry=(Y.duration / 3).astype(int))


def trained(model, x=NUMBERS, y=Y):
    model.fit(x, y, epochs=2, verbose=False)
    return model


def own_net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


# Each model, and the rows that it predicts for.
MODELS = {
    "two_towers": (
        lambda: trained(
            DHA(TwoTowerNet(3, 4, activation=nn.SELU), n_causes=2, gamma=3), y=Y_CAUSES
        ),
        NUMBERS,
    ),
    "concat": (
        lambda: trained(DHA(ConcatNet(3, 4), time_scale="linear", sampler="uniform")),
        NUMBERS,
    ),
    "sequence": (lambda: trained(DHA(SequenceEncoder(1, 4)), ARRAY[..., None]), ARRAY[..., None]),
    "own_tower": (lambda: trained(DHA(own_net())), NUMBERS),
    "own_cox": (lambda: trained(HarmonicCoxPH(own_net(), gamma=5)), NUMBERS),
    "fitter": (
        lambda: HarmonicCoxFitter().fit(TABLE.join(Y), formula="bs(age, df=4) + stage"),
        TABLE,
    ),
    "dha_estimator": (
        lambda: DHASurvivalAnalysis(n_causes=2, random_state=0).fit(GAPS, Y_CAUSES),
        GAPS,
    ),
    "linear_estimator": (lambda: HarmonicCoxSurvivalAnalysis(eps=0.2).fit(GAPS, Y), GAPS),
    "deep_estimator": (
        lambda: HarmonicCoxSurvivalAnalysis((4, 3), random_state=0).fit(GAPS, Y),
        GAPS,
    ),
}


def predictions(name, model):
    x, times = MODELS[name][1][:6], [1, 5, 12]
    if name == "fitter":
        return model.predict_survival_function(x, times).to_numpy()
    if name.endswith("estimator"):
        return np.c_[model.predict_survival_function(x, times, True), model.predict(x)]
    return model.predict_surv(x, times=times)


def reloaded_predictions(folder):
    return {
        name: predictions(
            name, load(Path(folder, f"{name}.dha"), own_net() if "own" in name else None)
        )
        for name in MODELS
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder, models = (
        tmp_path_factory.mktemp("models"),
        {name: make() for name, (make, _) in MODELS.items()},
    )
    for name, model in models.items():
        save(model, folder / f"{name}.dha")
    return folder, models


@pytest.fixture
def file(saved, tmp_path):
    path = tmp_path / "model.dha"
    save(saved[1]["linear_estimator"], path)
    return path


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as stored:
        header = json.loads(stored.metadata()["pycox_dha"])
    change(header)
    path.write_bytes(
        safetensors.numpy.save(
            safetensors.numpy.load(path.read_bytes()), {"pycox_dha": json.dumps(header)}
        )
    )


NEW_PROCESS = """
import sys, numpy, pycox_dha
from lifelines.datasets import load_rossi

def never_imported(*names):
    assert not (found := set(names) & set(sys.modules)), found

df = load_rossi().rename(columns={"week": "duration", "arrest": "event"})
pycox_dha.HarmonicCoxFitter().fit(df).concordance_index_
never_imported("torch", "pycox", "sklearn", "sksurv", "numba")

pycox_dha.DHASurvivalAnalysis(layers=["additive", "pairs"]).fit(df.iloc[:, 2:], df.iloc[:, :2])
pycox_dha.load(sys.argv[2] + "/layers.dha").predict([[0, 1]])
never_imported("torch", "pycox", "lightgbm")

import test_storage
numpy.savez(sys.argv[2] + "/out", **test_storage.reloaded_predictions(sys.argv[1]))
"""


def test_a_new_process_imports_only_what_it_needs_and_predicts_bit_for_bit(saved, tmp_path):
    (folder, models), rng = saved, np.random.default_rng(0)
    x = rng.normal(size=(1000, 2))
    y = simulate.censor(rng, rng.exponential(np.exp(-x.prod(axis=1))), 3)
    layered = DHASurvivalAnalysis(layers=("trees", "net"), random_state=0).fit(x, y)
    assert layered.layers_.kept.all()
    save(layered, tmp_path / "layers.dha")
    command = [sys.executable, "-c", NEW_PROCESS, folder, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    with np.load(tmp_path / "out.npz") as there:
        for name, model in models.items():
            np.testing.assert_array_equal(there[name], predictions(name, model))


def test_files_of_format_1_still_open():
    expected = json.loads((FORMAT_1 / "predictions.json").read_text())
    for name, values in reloaded_predictions(FORMAT_1).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["two_towers", "own_cox"])
def test_torch_files_of_format_1_still_open(name):
    expected = json.loads((FORMAT_1 / "torch_predictions.json").read_text())[name]
    model = (
        DHA(TwoTowerNet(3, 4, time_width=2)) if name == "two_towers" else HarmonicCoxPH(own_net())
    )
    model.load_model_weights(FORMAT_1 / f"{name}_weights.pt")
    for loaded in (model, type(model)(FORMAT_1 / f"{name}_net.pt")):
        np.testing.assert_allclose(predictions(name, loaded), expected, atol=1e-6)


def test_the_net_of_an_estimator_of_format_1_opens_alone_and_agrees(tmp_path):
    (path := tmp_path / "net.dha").write_bytes((FORMAT_1 / "dha_estimator.dha").read_bytes())
    estimator = load(path)
    rewrite(path, lambda h: h.update(model="DHA", state=h["state"]["dict"]["model"]))
    incidence = load(path).predict_cif(estimator.encoder_.transform(GAPS), [1, 5, 12])
    expected = estimator.predict_cumulative_incidence(GAPS, [1, 5, 12])
    np.testing.assert_allclose(incidence.transpose(2, 0, 1), expected, atol=1e-6)
    assert "format 1" in estimator.summary()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_format_1_saves_again_whole(name, tmp_path):
    def net():
        return own_net() if "own" in name else None

    save(old := load(FORMAT_1 / f"{name}.dha", net()), tmp_path / "model.dha")
    new = load(tmp_path / "model.dha", net())
    np.testing.assert_array_equal(predictions(name, new), predictions(name, old))
    assert new.gamma_ == old.gamma_ == old.gamma


@pytest.mark.parametrize("name", MODELS)
def test_any_changed_byte_is_refused(saved, name, tmp_path):
    content, path = (saved[0] / f"{name}.dha").read_bytes(), tmp_path / "model.dha"
    for position in np.linspace(0, len(content) - 1, 40).astype(int):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        )
        with pytest.raises(ValueError, match=r"damaged|Upgrade"):
            load(path, own_net() if "own" in name else None)


@pytest.mark.parametrize("kind", ["net", "model_weights"])
def test_a_changed_weight_in_a_torch_file_is_refused(saved, kind, tmp_path):
    model, path = saved[1]["two_towers"], tmp_path / "model.pt"
    getattr(model, f"save_{kind}")(path)
    weights = model.net.first.weight.detach().cpu().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(ValueError, match="damaged"):
        getattr(DHA(TwoTowerNet(3, 4)), f"load_{kind}")(path)


@pytest.mark.parametrize("name", ["two_towers", "own_cox"])
@pytest.mark.parametrize("kind", ["net", "model_weights"])
def test_a_failed_torch_write_leaves_the_earlier_file(saved, name, kind, tmp_path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError

    write, path = getattr(saved[1][name], f"save_{kind}"), tmp_path / "model.pt"
    write(path)
    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError):  # noqa: PT011
        write(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("two_towers", '"width": 4', '"width": 10000000'),
        ("two_towers", '"in_features": 3', '"in_features": 100000000000000'),
        ("concat", '"depth": 2', '"depth": 1000000000000'),
        ("sequence", '"width": 4', '"width": 10000000'),
    ],
)
def test_sizes_in_a_header_are_checked_before_anything_is_built(name, old, new, tmp_path):
    def enlarge(header):
        assert old in json.dumps(header)
        header.update(json.loads(json.dumps(header).replace(old, new)))

    (path := tmp_path / "model.dha").write_bytes((FORMAT_1 / f"{name}.dha").read_bytes())
    rewrite(path, enlarge)
    with pytest.raises(ValueError, match="larger net than its weights"):
        load(path)


@pytest.mark.parametrize("name", ["dha_estimator", "linear_estimator", "deep_estimator"])
def test_a_file_from_a_gpu_loads_anywhere(saved, name, tmp_path):
    (old := tmp_path / "old.dha").write_bytes((FORMAT_1 / f"{name}.dha").read_bytes())
    rewrite(old, lambda h: h["state"]["dict"]["parameters"]["dict"].update(device="cuda:7"))
    save(copy.deepcopy(saved[1][name]).set_params(device="cuda:7"), new := tmp_path / "new.dha")
    for path in (old, new):
        assert np.isfinite(predictions(name, load(path))).all()
        assert load(path, device="cpu").device == "cpu"


def test_settings_and_labels_come_back(saved):
    folder, models = saved
    model = load(folder / "two_towers.dha")
    assert (model.n_causes, model.gamma, type(model.net.shared[0])) == (2, 3, nn.SELU)
    np.testing.assert_array_equal(
        model.predict_cif(NUMBERS.iloc[:, ::-1]), models["two_towers"].predict_cif(NUMBERS)
    )
    assert len(trained(model, y=Y_CAUSES).log.to_pandas()) == 2
    for name in ("dha_estimator", "linear_estimator", "deep_estimator"):
        assert load(folder / f"{name}.dha").get_params() == models[name].get_params()
    pd.testing.assert_series_equal(
        load(folder / "linear_estimator.dha").coef_, models["linear_estimator"].coef_
    )


def test_a_file_holds_nothing_as_long_as_the_training_data(saved):
    for path in saved[0].iterdir():
        assert not any(200 in array.shape for array in safetensors.numpy.load_file(path).values())


def test_a_users_net_must_be_passed_and_must_match(saved):
    with pytest.raises(ValueError, match=r"load\(path, net=net\)"):
        load(saved[0] / "own_cox.dha")
    with pytest.raises(ValueError, match="does not match"):
        load(saved[0] / "own_cox.dha", nn.Linear(3, 1))


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_an_interrupted_save_leaves_the_earlier_file_whole(saved, file, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = file.read_bytes()
    monkeypatch.setattr(os, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(saved[1]["fitter"], file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_saving_again_keeps_the_files_permissions(saved, file):
    file.chmod(0o600)
    save(saved[1]["fitter"], file)
    assert file.stat().st_mode & 0o777 == 0o600
    assert isinstance(load(file), HarmonicCoxFitter)


def test_a_newer_format_asks_for_an_upgrade(file):
    rewrite(file, lambda header: header.update(format=3, state="anything"))
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        load(file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(pickle.dumps(print)),
        lambda path: path.write_bytes(safetensors.numpy.save({"a": np.zeros(1)})),
        lambda path: rewrite(path, lambda header: header.update(model="save")),
        lambda path: rewrite(path, lambda header: header["state"]["dict"].pop("fitted")),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(file, damage):
    damage(file)
    with pytest.raises(ValueError, match=r"model\.dha is damaged"):
        load(file)


def test_only_fitted_models_of_this_package_are_saved(tmp_path):
    for model in (DHA(TwoTowerNet(3)), DHASurvivalAnalysis()):
        with pytest.raises(NotFittedError):
            save(model, tmp_path / "model.dha")
    with pytest.raises(TypeError, match="own models"):
        save(nn.Linear(1, 1), tmp_path / "model.dha")
    assert not list(tmp_path.iterdir())
