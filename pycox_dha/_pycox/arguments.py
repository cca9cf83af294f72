"""What the arguments mean that the pycox models' methods share, said once for their docstrings."""

import inspect
import re
import textwrap

_SHARED = {
    "input": "The covariates, of shape (n, ...): an array, tensor or table, or a tuple of them.\n"
    "A prediction also takes a DataLoader of inputs that does not shuffle.",
    "target": "The outcome, as in `fit`.",
    "dataloader": "A DataLoader of ``(input, target)`` batches, or any object that yields them\n"
    "each time it is iterated.",
    "times": "The times to predict at, in any order. The default is the model's own.",
    "horizon": "One time for all rows, or one for each.",
    "cause": "One of several competing causes, counted from 1. The default is any event.",
    "conditional_after": "The time already survived, for all rows or for each. As in lifelines,\n"
    "times then count from there.",
    "entry": "With `groups`, makes the rows covariate paths: a row holds from its `entry` until\n"
    "its subject's next row.",
    "groups": "The subject of each row, shape (n,). Paths give one result for each subject, in\n"
    "order of first appearance.",
    "frequency": "How many identical people each row stands for, shape (n,).",
    "max_duration": "Where the default times end.",
    "baseline_hazards_": "A baseline to use in place of the model's: its steps, indexed by time.",
    "set_hazards": "Whether the model keeps the result for its predictions.",
    "sample": "Unused: the estimate is cheap, so it takes every row.",
    "batch_size": "How many rows the net sees at once.",
    "epochs": "With validation rows, the most epochs to run, and otherwise the exact number.",
    "callbacks": "torchtuples callbacks, such as ``EarlyStopping()``.",
    "metrics": "Further scores by name, each called as ``metric(output, durations, events)``.",
    "early_stopping": "False leaves stopping, and the choice of weights, to `epochs` and your\n"
    "callbacks.",
    "shuffle": "Whether batches take the rows in random order.",
    "verbose": "Whether training prints each epoch's scores. Predictions print nothing.",
    "lr_min": "The lowest learning rate to suggest.",
    "lr_max": "The highest learning rate to suggest.",
    "lr_range": "The first and the last learning rate to try.",
    "n_steps": "How many rates to try, one on each batch.",
    "tolerance": "The loss at which the search ends early.",
    "score_func": "Must be None. Pass `metrics` to `fit` instead.",
    "mean": "False gives a score for each batch.",
    "numpy": "Whether to return arrays and not tensors. A prediction's default is a tensor just\n"
    "if the input is one.",
    "eval_": "False leaves dropout and batch norm in the mode that they are in.",
    "to_cpu": "Whether a tensor result moves to the CPU.",
    "num_workers": "Accepted so that a pycox script runs, and unused.",
    "path": "A file's name, or an open binary file.",
}


def with_shared_arguments[C: type](cls: C) -> C:
    """Complete the "Parameters" that end each public method's docstring, in signature order."""
    shared = {key: f"{key}\n{textwrap.indent(text, '    ')}" for key, text in _SHARED.items()}
    for name, method in vars(cls).items():
        method = getattr(method, "__func__", method)
        if name.startswith("_") or not inspect.isfunction(method) or not method.__doc__:
            continue
        summary, _, listed = inspect.cleandoc(method.__doc__).partition(
            "\n\nParameters\n----------\n"
        )
        entries: dict[str, str] = {}
        for entry in re.findall(r"^\S.*(?:\n .*)*", listed, re.MULTILINE):
            entries |= dict.fromkeys(re.findall(r"\w+", re.split("[:\n]", entry)[0]), entry)
        code = method.__code__
        names = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *entries]
        lines = dict.fromkeys(filter(None, map((shared | entries).get, names)))
        if lines:
            method.__doc__ = "\n".join([f"{summary}\n\nParameters\n----------", *lines])
    return cls
