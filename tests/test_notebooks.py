"""The tutorials run cleanly, and are committed with what they print."""

import json
import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTEBOOKS = sorted((DOCS / "tutorials").glob("*.ipynb"))

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def cells(notebook, kind):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def source(notebook, kind):
    return "\n".join("".join(cell["source"]) for cell in cells(notebook, kind))


def outputs(notebook):
    return [output for cell in cells(notebook, "code") for output in cell["outputs"]]


def complaints(notebook):
    return [
        o for o in outputs(notebook) if o["output_type"] == "error" or o.get("name") == "stderr"
    ]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def test_the_committed_copy_has_the_outputs_of_one_clean_run(path):
    notebook = read(path)
    counts = [cell["execution_count"] for cell in cells(notebook, "code")]
    assert counts == list(range(1, len(counts) + 1))
    assert count_figures(notebook)
    assert not complaints(notebook)
    assert path.stat().st_size < 200_000, "Store its outputs with docs/tutorials/run.py."


def test_its_headings_and_links_suit_the_site(path):
    prose = source(read(path), "markdown")
    depths = [len(marks) for marks in re.findall(r"^(#+) ", prose, re.MULTILINE)]
    assert depths[0] == depths.count(1) == 1
    assert all(after <= before + 1 for before, after in pairwise(depths))
    for link in re.findall(r"\]\((?!http)([^)#]+)", prose):
        target = (path.parent / link).resolve()
        assert target.is_file()
        assert target.is_relative_to(DOCS)


@pytest.mark.skipif(
    os.environ.get("RUN_NOTEBOOKS") != "1", reason="set RUN_NOTEBOOKS=1 to run the notebooks"
)
def test_it_runs_without_errors_warnings_or_leftover_files(
    path, pycox_cache, tmp_path, monkeypatch
):
    # These come with the docs extra, which the other tests do without.
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    for name in re.findall(r"datasets\.(\w+)\.read_df", source(notebook, "code")):
        # The kernel starts in another folder, from which a relative path would miss the cache.
        monkeypatch.setenv("PYCOX_DATA_DIR", str(pycox_cache(name).parent.resolve()))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # it would displace the inline figures
    n_figures = count_figures(notebook)

    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    assert not complaints(notebook)
    assert count_figures(notebook) == n_figures
    assert not list(tmp_path.iterdir())
