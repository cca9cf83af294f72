"""The entry point of `pycox-dha` and `python -m pycox_dha`."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pycox_dha._cli.arguments import parse
from pycox_dha._cli.console import plain_messages


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with the arguments `argv`, by default those of the process."""
    args = parse(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours, and the library that reads this is not loaded yet.
        # Arrow's own allocator keeps tens of megabytes that a stream of chunks never needs.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    with plain_messages():
        import_module(f"pycox_dha._cli.{args.command}").run(args)


if __name__ == "__main__":
    main()
