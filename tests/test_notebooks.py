"""The tutorials run cleanly, and are committed with what they print."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "docs" / "tutorials").glob("*.ipynb"))

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("RUN_NOTEBOOKS") != "1", reason="set RUN_NOTEBOOKS=1 to run the notebooks"
    ),
    pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem),
]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def complaints(notebook):
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_the_committed_copy_has_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert count_figures(notebook)
    assert not complaints(notebook)


def test_it_runs_without_errors_warnings_or_leftover_files(
    path, pycox_cache, tmp_path, monkeypatch
):
    notebook = nbformat.read(path, as_version=4)
    source = "\n".join(cell.source for cell in code_cells(notebook))
    for name in re.findall(r"datasets\.(\w+)\.read_df", source):
        # The kernel starts in another folder, from which a relative path would miss the cache.
        monkeypatch.setenv("PYCOX_DATA_DIR", str(pycox_cache(name).parent.resolve()))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # it would displace the inline figures
    n_figures = count_figures(notebook)

    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    assert not complaints(notebook)
    assert count_figures(notebook) == n_figures
    assert not list(tmp_path.iterdir())
