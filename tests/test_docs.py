"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import doctest
import inspect
import re
import runpy
from pathlib import Path
from pkgutil import resolve_name

import pytest
from matplotlib import pyplot as plt

import pycox_dha

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
figures = runpy.run_path(str(DOCS / "figures.py"))
own_members = runpy.run_path(str(DOCS / "conf.py"))["own_members"]

README = ROOT / "README.md"
PAGES = {str(page.relative_to(ROOT)): page for page in [README, *figures["PAGES"]]}
EXAMPLES = {
    name: examples
    for name, page in PAGES.items()
    # The README's commands are for the reader's own files.
    if (
        examples := [
            example
            for example in figures["EXAMPLE"].finditer(page.read_text())
            if page != README or example["language"] == "python"
        ]
    )
}


def public_names():
    for name in pycox_dha.__all__:
        if name != "datasets" and inspect.ismodule(module := getattr(pycox_dha, name)):
            yield from (f"{name}.{member}" for member in module.__all__)
        else:
            yield name


def documented_parts(name):
    """Return a public object and, for a class, the members that its page shows."""
    value = resolve_name(f"pycox_dha.{name}")
    members = own_members(f"pycox_dha.{name}") if inspect.isclass(value) else []
    return {name: value} | {member: getattr(value, member) for member in members}


def undocumented(value):
    """Return the arguments that have no entry under "Parameters"."""
    doc = inspect.getdoc(value) or ""
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", doc + "\n", re.M | re.S)
    entries = re.findall(r"^([^\s:][^:\n]*)", section[1] if section else "", re.M)
    described = set(re.findall(r"\w+", " ".join(entries))) | {"self"}
    arguments = inspect.signature(value).parameters
    return [name for name in arguments if name not in described]


# pycox's own models index tensors in a way that torch warns of.
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence for multidimensional indexing")
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLES[page]:
        printed = figures["run"](example, names)
        assert printed or example["printed"] is None
        assert plt.get_fignums() or not example["picture"]
        plt.close("all")


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^   ([\w.]+)$", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(public_names())


@pytest.mark.parametrize("name", list(public_names()))
def test_docstrings_give_every_argument(name):
    parts = documented_parts(name)
    assert not [key for key, part in parts.items() if not part.__doc__]
    # Sphinx would take the words before a colon for a property's type.
    summaries = [p.__doc__.split("\n")[0] for p in parts.values() if isinstance(p, property)]
    assert not [summary for summary in summaries if ":" in summary]
    parts.pop("ExtrapolationWarning", None)  # It has the arguments of any warning.
    missing = {key: undocumented(part) for key, part in parts.items() if callable(part)}
    assert not {key: arguments for key, arguments in missing.items() if arguments}


def test_examples_in_docstrings_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner()
    for name in public_names():
        for key, part in documented_parts(name).items():
            names = dict(vars(inspect.getmodule(part) or pycox_dha))
            runner.run(parser.get_doctest(part.__doc__ or "", names, key, None, None))
    assert runner.tries
    assert not runner.failures
