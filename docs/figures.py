"""Run the manual's examples, and renew the pictures and printed results that follow them.

`python docs/figures.py` renews every page, or those that you name. A picture straight after an
example shows the figure that it drew, and a `text` block there shows what it printed.
"""

import io
import re
import shlex
import sys
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import pyplot as plt
from PIL import Image

from pycox_dha.__main__ import main

DOCS = Path(__file__).resolve().parent
PAGES = [*sorted(DOCS.glob("*.md")), *sorted(DOCS.glob("[a-z]*/*.md"))]
EXAMPLE = re.compile(
    r"^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?:\n!\[[^]]*\]\((?P<picture>[^)]*)\))?",
    re.DOTALL | re.MULTILINE,
)


def run(example: re.Match, names: dict) -> str:
    """Run Python in `names`, or a shell example's `pycox-dha` lines. Return what they print."""
    with redirect_stdout(io.StringIO()) as printed:
        if example["language"] == "python":
            exec(example["code"], names)
        else:
            lines = example["code"].replace("\\\n", " ")
            for arguments, log in re.findall(r"^pycox-dha\b(.*?)(?: 2> (.*))?$", lines, re.M):
                with open(log, "w") if log else nullcontext(sys.stderr) as to, redirect_stderr(to):
                    main(shlex.split(arguments, comments=True))
    return "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())


def renew(page: Path) -> None:
    """Write a page's pictures and printed results."""
    text, names = page.read_text(), {}

    def renewed(example: re.Match) -> str:
        printed = run(example, names)
        if example["picture"]:
            plt.savefig(drawn := io.BytesIO(), dpi=120, bbox_inches="tight")
            small = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            small.save(page.parent / example["picture"], optimize=True)
        plt.close("all")
        if example["printed"] is None:
            return example[0]
        start, end = example.span("printed")
        return text[example.start() : start] + printed + text[end : example.end()]

    with TemporaryDirectory() as folder, chdir(folder):
        page.write_text(EXAMPLE.sub(renewed, text))


if __name__ == "__main__":
    plt.switch_backend("Agg")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        renew(page)
