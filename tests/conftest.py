import os
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from hypothesis import settings

# The tests run in a process for each core. Those start later, and read this as they do.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def _data_file(variable, name):
    path = Path(os.environ.get(variable, "")) / name
    if variable not in os.environ or not path.exists():
        pytest.skip(f"needs {name} in the folder that {variable} names")
    return path


@pytest.fixture(scope="session")
def r_survival():
    """Read one of R's survival data sets by name, or skip the test."""
    return lambda name: pd.read_csv(_data_file("R_SURVIVAL_DATA_DIR", f"{name}.csv"))


@pytest.fixture(scope="session")
def pycox_cache():
    """Return the path of one of pycox's cached data sets by name, or skip the test."""
    return lambda name: _data_file("PYCOX_DATA_DIR", f"{name}.feather")
