"""Any pycox-style net as a function of covariates and many times."""

import inspect
from annotationlib import Format
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pycox_dha._neural.interpolation import Interpolation
from pycox_dha._torch.inputs import Inputs, count_rows, map_tensors, split_outputs
from pycox_dha._torch.modes import plain
from pycox_dha.nets import ConcatNet, SplitNet, TwoTowerNet

_WIDTH = 64
_LOCAL_WIDTH = 8
_TIME_NAMES = ("t", "time", "times", "duration", "durations")


class HazardModule(nn.Module):
    """The user's `net`, and what DHA adds: a `head` if it takes no time, `stretches` at jumps."""

    def __init__(
        self, net: nn.Module, head: Head | None, stretches: Stretches | None, n_causes: int
    ) -> None:
        super().__init__()
        self.net, self.head, self.stretches, self.n_causes = net, head, stretches, n_causes

    @property
    def subject_weights(self) -> Tensor | None:
        """The first weights that see the subject alone, if our own layers take the time."""
        if self.head is not None:
            return self.head.proportional.weight
        net = plain(self.net)
        return net.first.get_parameter("weight") if isinstance(net, SplitNet) else None

    def forward(
        self, inputs: Inputs, times: Tensor, interpolation: Interpolation | None = None
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the output at `times`, (n, M) or (1, M), as (n, M, n_causes), and any others.

        With an `interpolation` onto `times`, the net itself is read only at its points.
        """
        if interpolation is None:
            output, extras, subject = self.smooth(inputs, times)
        else:
            output, extras, subject = self.smooth(inputs, interpolation.points)
            output = interpolation(output)
        if self.stretches is not None:
            subject = plain(self.net).encode(inputs[0]) if subject is None else subject
            output = output + self.stretches(subject, times)
        return output, extras

    def smooth(
        self, inputs: Inputs, times: Tensor
    ) -> tuple[Tensor, tuple[Any, ...], Tensor | None]:
        """Return `forward` without the stretches, and any description of the subjects."""
        n, m, subject = count_rows(inputs), times.shape[1], None
        if self.head is not None:
            tower, extras = split_outputs(self.net(*inputs))
            output = self.head(subject := tower.reshape(len(tower), -1), times)
        elif type(self.net) in (ConcatNet, TwoTowerNet):  # a subclass may have its own forward
            subject = plain(self.net).encode(inputs[0])
            output, extras = self.net(*inputs, times, encoded=subject), ()
        elif getattr(self.net, "takes_many_times", False):
            output, extras = split_outputs(self.net(*inputs, times))
        else:
            repeated = map_tensors(lambda x: x.repeat_interleave(m, dim=0), inputs)
            output, extras = split_outputs(self.net(*repeated, times.expand(n, m).reshape(-1, 1)))
            extras = tuple(x[::m] if getattr(x, "shape", ())[:1] == (n * m,) else x for x in extras)
        if output.numel() != n * m * self.n_causes:
            raise ValueError(
                f"A net that takes time must give {self.n_causes} output(s) a row, one for each "
                f"cause, but gives {output.numel() / (n * m):g}."
            )
        return output.reshape(n, m, self.n_causes), extras, subject


class Head(nn.Module):
    """The layers that join a tower's output with time: a proportional term, and a correction."""

    def __init__(self, in_features: int, n_causes: int) -> None:
        super().__init__()
        self.proportional = nn.Linear(in_features, n_causes, bias=False)
        if in_features == 1:  # a Cox net's score starts out as what it is, the log risk
            nn.init.ones_(self.proportional.weight)
        self.correction = ConcatNet(in_features, _WIDTH, depth=1, dropout=0.0, n_quantiles=None)
        self.correction.adapt(torch.empty(0, in_features), n_causes)

    @classmethod
    def shaped_as(cls, weights: dict[str, Tensor]) -> Head:
        """Return a head for a `HazardModule`'s stored `weights`, and never a larger one."""
        n_causes, in_features = weights["head.proportional.weight"].shape
        shapes = [weights[f"head.correction.{n}.weight"].shape for n in ("first", "shared.1")]
        if shapes != [(_WIDTH, in_features), (n_causes, _WIDTH)]:
            raise RuntimeError(f"its head has the shapes {shapes}")
        return cls(in_features, n_causes)

    def forward(self, tower: Tensor, times: Tensor) -> Tensor:
        correction = self.correction(tower, times).reshape(len(tower), times.shape[1], -1)
        return correction + self.proportional(tower).unsqueeze(1)


class Stretches(nn.Module):
    """``w[s] @ silu(A x + a) + b[s]`` in each stretch ``s`` between the `jumps` of the net's time.

    A net is smooth in time, so without this it would give one group's spike to all. It starts at 0.
    """

    jumps: Tensor

    def __init__(self, in_features: int, jumps: np.ndarray, n_causes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(in_features, _LOCAL_WIDTH)
        self.local = nn.Linear(_LOCAL_WIDTH, (len(jumps) + 1) * n_causes)
        for parameter in self.local.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("jumps", torch.tensor(jumps), persistent=False)

    def forward(self, subject: Tensor, times: Tensor) -> Tensor:
        """Return the term of each `subject`, (n, in_features), at `times`, as (n, M, n_causes)."""
        terms = self.local(nn.functional.silu(self.hidden(subject)))
        terms = terms.unflatten(1, (len(self.jumps) + 1, -1))
        stretch = torch.bucketize(times.contiguous(), self.jumps)
        if len(stretch) == 1:  # shared times, which go outermost in memory
            return terms.transpose(0, 1).contiguous().index_select(0, stretch[0]).transpose(0, 1)
        return terms.gather(1, stretch[..., None].expand(len(terms), -1, terms.shape[2]))


def takes_time(net: nn.Module, n_inputs: int) -> bool:
    """Tell ``net(*inputs, time)`` from ``net(*inputs)`` by the arguments of `forward`."""
    # As text, since an annotation may name what is imported only for type checking.
    signature = inspect.signature(net.forward, annotation_format=Format.STRING)
    parameters = signature.parameters.values()
    positional: list[Any] = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    required = sum(p.default is p.empty for p in positional)
    if required == n_inputs + 1:
        return True
    if required <= n_inputs <= len(positional):
        return n_inputs < len(positional) and positional[n_inputs].name in _TIME_NAMES
    raise TypeError(
        f"Cannot tell whether the net takes time: there are {n_inputs} input(s), and its forward "
        f"is {signature}. Pass net_takes_time=True if it is called as "
        "net(*inputs, time), or False if as net(*inputs)."
    )
