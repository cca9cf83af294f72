"""Any covariates, nested in tuples or read from a DataLoader, as the tensors that a net takes."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from pycox_dha._data.checks import (
    as_numbers,
    as_pandas,
    check_aligned,
    check_finite,
    select_columns,
)

Inputs = tuple[Any, ...]  # tensors, or tuples of them


def as_tuple(input: Any) -> tuple[Any, ...]:
    """Return the net's positional arguments."""
    return tuple(input) if _is_nested(input) else (input,)


def split_outputs(output: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """Return a net's first output, which is the survival model's, and any others."""
    first, *others = output if isinstance(output, tuple | list) else (output,)
    if not isinstance(first, Tensor):
        raise TypeError(
            "The net must return a tensor, or a tuple that starts with one, but returns a "
            f"{type(first).__name__}."
        )
    return first, tuple(others)


def split_target(target: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the outcome in a `target`, and anything beside it, as in ``((t, e), x)``."""
    first = target[0] if isinstance(target, tuple | list) and target else None
    table = as_pandas(first)
    is_table = isinstance(table, pd.DataFrame) and table.shape[1] > 1
    is_table |= isinstance(table, np.ndarray) and table.dtype.names is not None
    if is_table or isinstance(first, Mapping) or _is_nested(first):
        return first, tuple(target[1:])
    return target, ()


def as_extras(extras: tuple[Any, ...], n_rows: int, dtype: torch.dtype) -> Inputs:
    """Return the targets of a user's own loss as tensors, with floats in `dtype`."""
    arrays = [
        np.require(_numbers(as_pandas(part)), None, ["C", "W"]) for part in leaves(extras) if extras
    ]
    if any(array.shape[:1] != (n_rows,) for array in arrays):
        raise ValueError(f"Each target beside the outcome needs {n_rows} rows, as the input has.")
    tensors = (t.to(dtype) if t.is_floating_point() else t for t in map(torch.from_numpy, arrays))
    return tuple(_nest_like(part, tensors) for part in extras)


def leaves(tree: Any) -> list[Any]:
    """Return the arrays in nested tuples, in order."""
    return [leaf for part in tree for leaf in leaves(part)] if _is_nested(tree) else [tree]


def map_tensors(function: Callable[..., Tensor], *trees: Inputs) -> Inputs:
    """Apply `function` to the matching tensors of equally nested tuples."""
    return tuple(
        function(*parts) if isinstance(parts[0], Tensor) else map_tensors(function, *parts)
        for parts in zip(*trees, strict=True)
    )


def take_rows(inputs: Inputs, rows: Any) -> Inputs:
    """Index every tensor by row."""
    return map_tensors(lambda tensor: tensor[rows], inputs)


def count_rows(inputs: Inputs) -> int:
    """Return the number of rows."""
    return len(leaves(inputs)[0])


def known_rows(input: Any) -> int | None:
    """Return the number of rows in a user's `input`, or None for a stream."""
    first = leaves(input)[0]
    return None if isinstance(input, DataLoader) or not np.shape(first) else len(first)


def is_matrix(inputs: Inputs) -> bool:
    """Return whether the inputs are one matrix of floats."""
    first = inputs[0]
    return (
        len(inputs) == 1
        and isinstance(first, Tensor)
        and first.ndim == 2
        and first.is_floating_point()
    )


def row_labels(input: Any) -> pd.Index | None:
    """Return the index of the first pandas object among the inputs, if there is one."""
    return next((x.index for x in leaves(input) if isinstance(x, pd.DataFrame | pd.Series)), None)


def wants_numpy(input: Any, numpy: bool | None) -> bool:
    """Apply pycox's rule: the result is a tensor if the input is, unless `numpy` says."""
    return not isinstance(leaves(input)[0], Tensor) if numpy is None else numpy


def float_dtype(net: nn.Module) -> torch.dtype:
    """Return the dtype that a net computes in."""
    return next((p.dtype for p in net.parameters() if p.is_floating_point()), torch.float32)


@dataclass(frozen=True)
class InputSpec:
    """What the training inputs looked like, with one entry for each array among them.

    Attributes
    ----------
    columns
        A DataFrame's column names, which later frames are matched by.
    widths
        A matrix's number of columns, unless batches may differ in it.
    kinds
        How the array reaches the net: "f" as floats, "i" as int64 (codes for embeddings, or
        lengths), or "b" as booleans (a mask).
    """

    columns: list[list[Any] | None]
    widths: list[int | None]
    kinds: list[str]

    @classmethod
    def of(cls, input: Any, net: nn.Module, one_batch: bool = False) -> InputSpec:
        """Describe the training `input`, or the first batch of it."""
        first = next(iter(input)) if isinstance(input, DataLoader) else input
        parts = [as_pandas(part) for part in leaves(first)]
        embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in net.modules())
        arrays, several = [_numbers(part) for part in parts], len(parts) > 1
        likely = {"f": False, "b": several}
        kinds = [
            _kind(a) if likely.get(_kind(a), embeds or (a.ndim == 1 and several)) else "f"
            for a in arrays
        ]
        return cls(
            [list(part.columns) if isinstance(part, pd.DataFrame) else None for part in parts],
            [
                a.shape[1] if a.ndim == 2 and kind == "f" and not one_batch else None
                for a, kind in zip(arrays, kinds, strict=True)
            ],
            kinds,
        )

    def retyped(self, input: Any) -> Iterator[InputSpec]:
        """Yield this description, and then those that read whole numbers or booleans otherwise."""
        arrays = (_numbers(as_pandas(part)) for part in leaves(input))
        choices = [
            dict.fromkeys([k, _kind(a), "f"]) for k, a in zip(self.kinds, arrays, strict=True)
        ]
        every = itertools.islice(itertools.product(*choices), 256)
        for kinds in sorted(
            every, key=lambda kinds: sum(map(operator.ne, kinds, self.kinds, strict=True))
        ):
            yield replace(self, kinds=list(kinds))

    def convert(self, input: Any, dtype: torch.dtype) -> Inputs:
        """Check `input` against the training inputs, and return it as CPU tensors."""
        parts = leaves(input)
        if len(parts) != len(self.kinds):
            raise ValueError(
                f"The model takes {len(self.kinds)} input array(s), but got {len(parts)}. Pass "
                "rows as one array. For prediction, a DataLoader must leave out the target."
            )
        check_aligned(*parts)
        tensors = [self._tensor(part, i, dtype) for i, part in enumerate(parts)]
        lengths = [len(tensor) for tensor in tensors]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(f"The covariates need one number of rows above 0, but have {lengths}.")
        remaining = iter(tensors)
        return tuple(_nest_like(part, remaining) for part in as_tuple(input))

    def chunks(self, input: Any, dtype: torch.dtype, size: int) -> Iterator[Inputs]:
        """Yield `size` rows at a time, cut the same way from arrays and from a DataLoader."""
        if not isinstance(input, DataLoader):
            input = [input]
        elif input.drop_last or any(
            isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
            for sampler in (input.sampler, getattr(input.batch_sampler, "sampler", None))
        ):
            raise ValueError(
                "This DataLoader shuffles or drops rows, so predictions would not match them. "
                "Build it with shuffle=False and drop_last=False."
            )
        held: Inputs = ()
        for batch in input:
            inputs = self.convert(batch, dtype)
            if held and _row_shapes(held) == _row_shapes(inputs):
                inputs = map_tensors(lambda *pair: torch.cat(pair), held, inputs)
            elif held:
                yield held
            n_rows = count_rows(inputs)
            whole = n_rows - n_rows % size
            for start in range(0, whole, size):
                yield take_rows(inputs, slice(start, start + size))
            held = take_rows(inputs, slice(whole, None)) if whole < n_rows else ()
        if held:
            yield held

    def _tensor(self, part: Any, position: int, dtype: torch.dtype) -> Tensor:
        columns, width = self.columns[position], self.widths[position]
        if isinstance(part := as_pandas(part), pd.DataFrame):
            columns = list(part.columns) if columns is None else columns
            part = select_columns(part, columns)
        array = _numbers(part)
        if array.ndim == 1 and len(self.kinds) == 1 and self.kinds[0] == "f":
            array = array[:, None]
        if array.ndim == 0 or (width is not None and array.shape[1:] != (width,)):
            raise ValueError(
                f"The covariates have shape {array.shape}, but the model takes (rows, {width})."
            )
        if (kind := self.kinds[position]) != "f":
            check_finite(array, columns)
            typed = np.require(array, np.int64 if kind == "i" else bool, ["C", "W"])
            if _kind(array) != kind and (typed != array).any():
                held = "whole numbers" if kind == "i" else "booleans"
                raise ValueError(f"Input {position} held {held} in training, but not here.")
            return torch.from_numpy(typed)
        with np.errstate(over="ignore"):  # reported just below, as infinite
            array = np.require(
                array, np.float64 if dtype == torch.float64 else np.float32, ["C", "W"]
            )
        check_finite(array, columns)
        if isinstance(part, Tensor) and part.requires_grad and torch.is_grad_enabled():
            return part.to(dtype).reshape(array.shape)
        return torch.from_numpy(array).to(dtype)


def _is_nested(value: Any) -> bool:
    """Tell a tuple of arrays from a matrix that is written as lists."""
    if not isinstance(value, tuple | list) or not value:
        return False
    return bool(getattr(value[0], "shape", ())) or _is_nested(value[0])


def _nest_like(tree: Any, tensors: Iterator[Tensor]) -> Any:
    return tuple(_nest_like(part, tensors) for part in tree) if _is_nested(tree) else next(tensors)


def _row_shapes(inputs: Inputs) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in leaves(inputs)]


def _kind(array: np.ndarray) -> str:
    return array.dtype.kind.replace("u", "i")


def _numbers(part: Any) -> np.ndarray:
    if isinstance(part, pd.DataFrame) and any(
        not isinstance(dtype, np.dtype) or dtype.kind not in "iuf" for dtype in part.dtypes
    ):
        return np.column_stack([as_numbers(v, f"Column {name!r}") for name, v in part.items()])
    return as_numbers(part, "The covariates")
