import tracemalloc

import numpy as np
import pandas as pd
import pytest

from pycox_dha import datasets
from pycox_dha._pycox import pycox

# ruff: noqa: NPY002 (pycox simulates from the global state)

FLCHAIN = {
    "age": [97, 92, 94], "sex": ["F", "M", "F"], "sample.yr": [1997, 2000, 1997],
    "kappa": [5.7, 0.9, 4.4], "lambda": [4.9, 0.7, 3.9], "flc.grp": [10, 1, 10],
    "creatinine": [1.7, 0.9, None], "mgus": [0, 0, 1], "futime": [85, 1281, 69],
    "death": [1, 0, 1], "chapter": ["Circulatory", None, "Mental"],
}  # fmt: skip
NWTCO = {
    "seqno": [1, 2], "instit": [2, 1], "histol": [2, 1], "stage": [1, 2], "study": [3, 4],
    "rel": [0, 1], "edrel": [6075, 412], "age": [25, 50], "in.subcohort": [False, True],
}  # fmt: skip


def cached_at(loader, path):
    fresh = type(loader)()
    fresh.path = path
    return fresh


@pytest.mark.parametrize("first_column", ["rownames", "Unnamed: 0"])
@pytest.mark.parametrize(("name", "columns"), [("flchain", FLCHAIN), ("nwtco", NWTCO)])
def test_r_files_load_under_either_header(name, columns, first_column, tmp_path):
    rows = pd.DataFrame(columns)
    rows.rename_axis(first_column).reset_index().to_feather(tmp_path / "new.feather")
    rows.rename_axis("Unnamed: 0").reset_index().to_feather(tmp_path / "old.feather")
    ours = cached_at(getattr(datasets, name), tmp_path / "new.feather")
    host = cached_at(getattr(pycox.datasets, name), tmp_path / "old.feather")
    assert len(ours.read_df()) == 2
    pd.testing.assert_frame_equal(ours.read_df(), host.read_df())
    pd.testing.assert_frame_equal(ours.read_df(False), host.read_df(processed=False))


@pytest.mark.parametrize("name", ["support", "metabric", "gbsg", "flchain", "nwtco"])
def test_real_files_pass_pycoxs_checksum(name, pycox_cache, tmp_path):
    rows = pd.read_feather(pycox_cache(name)).rename(columns={"Unnamed: 0": "rownames"})
    rows.to_feather(tmp_path / "rows.feather")
    assert cached_at(getattr(datasets, name), tmp_path / "rows.feather").checksum()


def test_simulating_keeps_the_global_state_and_hides_the_truth(tmp_path):
    loader = cached_at(datasets.rr_nl_nhp, tmp_path / "ours.feather")
    expected = np.random.RandomState(5).random(3)
    np.random.seed(5)
    assert list(loader.read_df()) == ["x0", "x1", "x2", "duration", "event"]
    np.testing.assert_array_equal(np.random.random(3), expected)
    host = cached_at(pycox.datasets.rr_nl_nhp, tmp_path / "host.feather")
    pd.testing.assert_frame_equal(loader.read_df(add_true=True), host.read_df())


@pytest.mark.parametrize("name", ["sac3", "sac_admin5"])
def test_batches_draw_pycoxs_rows_in_less_memory(name, tmp_path):
    loader = cached_at(getattr(datasets, name), tmp_path / "rows.feather")
    loader._n_rows = 3100
    tracemalloc.start()
    rows, peak = loader.read_df(add_true=True), tracemalloc.get_traced_memory()[1]
    np.random.seed(1234)
    study = loader._study()
    expected = study.dict2df(study.simulate(3100), True, name == "sac_admin5")
    host_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(rows, expected, check_like=True, rtol=1e-12)
    assert peak < host_peak / 3
    assert not [column for column in loader.read_df() if "true" in column]


@pytest.mark.parametrize("name", ["kkbox", "kkbox_v1"])
def test_missing_kkbox_is_an_error(name, tmp_path):
    loader = type(getattr(datasets, name))()
    loader._path_dir = tmp_path
    loader.path_train = loader.path_covariates = tmp_path / "absent.feather"
    with pytest.raises(FileNotFoundError, match=rf"{name}\.download_kkbox"):
        loader.read_df()


def test_splitting_kkbox_keeps_the_global_state(tmp_path):
    loader = type(datasets.kkbox_v1)()
    loader._path_dir = tmp_path
    pd.DataFrame({"msno": np.arange(80) // 2}).to_feather(tmp_path / "covariates.feather")
    np.random.seed(5)
    loader._make_train_test_split()
    assert np.random.random() == np.random.RandomState(5).random()
    assert len(pd.read_feather(tmp_path / "test.feather")) == 20
