"""Progress, warnings and errors as plain lines on stderr."""

import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import chain

from tqdm import tqdm


def say(line: str) -> None:
    """Write a line to stderr, clear of any progress bar."""
    tqdm.write(line, sys.stderr)


def with_progress[Rows: Sized](parts: Iterator[Rows], total: int | None) -> Iterator[Rows]:
    """Count the rows that pass. Nothing shows before the first part, where most mistakes end."""
    first, pause = next(parts), 0.2 if sys.stderr.isatty() else 10  # A log needs few lines.
    with tqdm(total=total, unit=" rows", unit_scale=True, mininterval=pause) as progress:
        for part in chain([first], parts):
            yield part
            progress.update(len(part))


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show each warning once, and turn an error into one message and a status that is not 0."""
    seen = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        # Each chunk repeats a warning with its own counts and examples, after the same subject.
        subject = re.match(r"Column (['\"]).*?\1 \w+", text := str(message))
        if (key := subject[0] if subject else re.sub(r"\d[\d.,e+]*", "", text)) not in seen:
            seen.add(key)
            say(f"Warning: {text}")

    with warnings.catch_warnings(action="always", category=UserWarning), ExitStack() as stack:
        warnings.showwarning = show
        if threading.current_thread() is threading.main_thread():
            # A job that a scheduler stops must still remove its unfinished file.
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        try:
            yield
        except (OSError, TypeError, ValueError, NotImplementedError, MemoryError) as error:
            text = str(error) or type(error).__name__
            say(" ".join([f"Error: {text}", *getattr(error, "__notes__", ())]))
            sys.exit(1)
        except KeyboardInterrupt:
            say("Interrupted.")
            sys.exit(130)
