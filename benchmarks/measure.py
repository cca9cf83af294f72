"""Timing, peak memory and the command line, for every benchmark."""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def seconds(job: Callable[[], object], repeats: int = 1) -> float:
    """Return the least CPU time of `repeats` runs."""
    return min(timed(job)[1] for _ in range(repeats))


def timed(job: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return a job's result and its CPU seconds."""
    start = time.process_time()
    return job(*args), time.process_time() - start


def in_new_process(job: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return a job's result, and the peak gigabytes of a process that did nothing else (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, job, *args).result()


def run_parts(*parts: Callable[[], None]) -> None:
    """Run the parts named on the command line, or else all of them."""
    named = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or named:
        named[name]()


def _with_peak(job: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    result = job(*args)
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return result, int(kilobytes) * 1024 / 1e9
