"""What a new process imports, and needs."""

import os
import subprocess
import sys

import pytest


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
