"""Any covariates, nested in tuples or read from a DataLoader, as the tensors that a net takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from pycox_dha._data.checks import as_numbers, check_aligned, check_finite, select_columns

Inputs = tuple[Any, ...]  # tensors, or tuples of them


def as_tuple(input: Any) -> tuple[Any, ...]:
    """Return the net's positional arguments."""
    return tuple(input) if _is_nested(input) else (input,)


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
    integer
        Whether the array reaches the net as int64: codes for embeddings, or lengths.
    """

    columns: list[list[Any] | None]
    widths: list[int | None]
    integer: list[bool]

    @classmethod
    def of(cls, input: Any, net: nn.Module, one_batch: bool = False) -> "InputSpec":
        """Describe the training `input`, or the first batch of it."""
        parts = leaves(next(iter(input)) if isinstance(input, DataLoader) else input)
        embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in net.modules())
        arrays = [_numbers(part) for part in parts]
        integer = [
            a.dtype.kind in "iu" and (embeds or (a.ndim == 1 and len(parts) > 1)) for a in arrays
        ]
        return cls(
            [list(part.columns) if isinstance(part, pd.DataFrame) else None for part in parts],
            [
                a.shape[1] if a.ndim == 2 and not (one_batch or whole) else None
                for a, whole in zip(arrays, integer, strict=True)
            ],
            integer,
        )

    def retyped(self, input: Any) -> Iterator["InputSpec"]:
        """Yield this description, and then each that reads one integer array the other way."""
        yield self
        for position, part in enumerate(leaves(input)):
            if _numbers(part).dtype.kind in "iu":
                flipped = [whole != (i == position) for i, whole in enumerate(self.integer)]
                yield replace(self, integer=flipped)

    def convert(self, input: Any, dtype: torch.dtype) -> Inputs:
        """Check `input` against the training inputs, and return it as CPU tensors."""
        parts = leaves(input)
        if len(parts) != len(self.integer):
            raise ValueError(
                f"The model takes {len(self.integer)} input array(s), but got {len(parts)}. Pass "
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
        if isinstance(part, pd.DataFrame):
            columns = list(part.columns) if columns is None else columns
            part = select_columns(part, columns)
        array = _numbers(part)
        if array.ndim == 1 and len(self.integer) == 1 and not self.integer[0]:
            array = array[:, None]
        if array.ndim == 0 or (width is not None and array.shape[1:] != (width,)):
            raise ValueError(
                f"The covariates have shape {array.shape}, but the model takes (rows, {width})."
            )
        if self.integer[position]:
            check_finite(array, columns)
            if array.dtype.kind == "f" and (array % 1).any():
                raise ValueError(f"Input {position} held whole numbers in training, but not here.")
            return torch.from_numpy(np.require(array, np.int64, ["C", "W"]))
        with np.errstate(over="ignore"):  # reported just below, as infinite
            array = np.require(
                array, np.float64 if dtype == torch.float64 else np.float32, ["C", "W"]
            )
        check_finite(array, columns)
        return torch.from_numpy(array).to(dtype)


def _is_nested(value: Any) -> bool:
    """Tell a tuple of arrays from a matrix that is written as lists."""
    if not isinstance(value, tuple | list) or not value:
        return False
    return getattr(value[0], "ndim", 0) > 0 or _is_nested(value[0])


def _nest_like(tree: Any, tensors: Iterator[Tensor]) -> Any:
    return tuple(_nest_like(part, tensors) for part in tree) if _is_nested(tree) else next(tensors)


def _row_shapes(inputs: Inputs) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in leaves(inputs)]


def _numbers(part: Any) -> np.ndarray:
    if isinstance(part, pd.DataFrame) and any(
        not isinstance(dtype, np.dtype) or dtype.kind not in "iuf" for dtype in part.dtypes
    ):
        return np.column_stack([as_numbers(v, f"Column {name!r}") for name, v in part.items()])
    return as_numbers(part, "The covariates")
