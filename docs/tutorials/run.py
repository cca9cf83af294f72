"""Execute the tutorials and store their outputs, from which the site shows them.

Run `python docs/tutorials/run.py`, or name the notebooks to run.
"""

import base64
import io
import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def refresh(path: Path) -> None:
    """Execute one notebook in an empty folder, and write it back if it ran without a warning."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if output.get("name") == "stderr":
            sys.exit(f"{path.name} is unchanged, since it printed:\n{output.text}")
        if "image/png" in output.get("data", {}):
            output.data["image/png"] = smaller(output.data["image/png"])
    nbformat.write(notebook, path)


def smaller(png: str) -> str:
    """Return a figure in a palette of 256 colours, which takes a third of the space."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.quantize(method=Image.Quantize.MAXCOVERAGE).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)  # It would displace the inline figures.
    if cache := os.environ.get("PYCOX_DATA_DIR"):
        os.environ["PYCOX_DATA_DIR"] = os.path.abspath(cache)
    for path in map(Path, sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb"))):
        print(path.name, flush=True)
        refresh(path)
