"""Nets for `DHA`."""

from collections.abc import Callable
from itertools import repeat

import torch
from torch import Tensor, nn

from pycox_dha._data.checks import check_count
from pycox_dha._torch.layers import (
    Features,
    ResizableLinear,
    SubjectDropout,
    plain_arguments,
    weight_sum,
)

__all__ = ["ConcatNet", "SequenceEncoder", "TwoTowerNet"]

_CACHED_VALUES = 2**17


class SplitNet(nn.Module):
    """``shared(cat[tower(x), tower(t)])``, with the first shared layer split in two.

    That layer is linear in the concatenation, so its covariate part runs once a subject. In
    prediction, its time part runs once for all subjects.
    """

    takes_many_times = True

    def __init__(
        self,
        in_features: int,
        width: int,
        tower_depth: int,
        shared_depth: int,
        time_width: int,
        activation: Callable[[], nn.Module],
        layer_norm: bool,
        dropout: float,
        n_quantiles: int | None,
    ) -> None:
        super().__init__()
        check_count(in_features, "in_features")
        check_count(width, "width")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, but is {dropout!r}.")

        def layers(sizes: list[int], drop: float) -> list[nn.Module]:
            """What follows a first linear layer with `sizes[0]` outputs."""
            result: list[nn.Module] = []
            for size, following in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
                result += [nn.LayerNorm(size)] if layer_norm else []
                result += [activation(), *([SubjectDropout(drop)] if drop else [])]
                result += [ResizableLinear(size, following)]
            return result

        self.features = None if n_quantiles is None else Features(in_features, n_quantiles)
        self.first = ResizableLinear(in_features, width)
        self.covariate_tower = nn.Sequential(*layers([width] * (tower_depth + 1), dropout))
        time_sizes = [time_width] * tower_depth + [width]
        self.time_tower = nn.Sequential(nn.Linear(1, time_sizes[0]), *layers(time_sizes, 0))
        # The last hidden layer runs at every time, so it has dropout only if no other layer does.
        last_dropout = dropout if tower_depth + shared_depth == 1 else 0
        inner = layers([width] * shared_depth, dropout)
        self.shared = nn.Sequential(*inner, *layers([width, 1], last_dropout))
        self.register_buffer("adapted", torch.tensor(False))
        self._fingerprint = weight_sum(self)

    def adapt(self, x: Tensor, n_causes: int) -> None:
        """Fit the input features to some rows, and give the net an output for each cause.

        `DHA` calls this before it first trains the net. Untouched weights are drawn again, so
        that its `random_state` decides them. A net that was trained elsewhere keeps its weights.

        Parameters
        ----------
        x : shape (n, in_features)
            Training rows.
        n_causes
            The number of competing causes.
        """
        last = self.shared[-1]
        assert isinstance(last, ResizableLinear)
        untouched = not self.adapted and abs(weight_sum(self) - self._fingerprint) < 1e-9
        last.resize(last.in_features, n_causes)
        if untouched:
            if self.features is not None:
                self.features.adapt(x)
                self.first.resize(self.features.out_features, self.first.out_features)
            for module in self.modules():
                if isinstance(module, nn.Linear):
                    module.reset_parameters()
        elif self.features is not None:
            self.features.readapt(x)
        self.get_buffer("adapted").fill_(True)

    def encode(self, x: Tensor) -> Tensor:
        """Return the covariates as the first layer sees them.

        Parameters
        ----------
        x : shape (n, in_features)
            The covariates.
        """
        return x if self.features is None else self.features(x)

    def forward(self, x: Tensor, time: Tensor, *, encoded: Tensor | None = None) -> Tensor:
        """Return the output, of shape (n, M), or (n, M, n_causes) with several causes.

        Parameters
        ----------
        x : shape (n, in_features)
            The covariates.
        time : shape (n, M) or (1, M)
            Each row's own times, or those that all rows share.
        encoded : optional
            ``encode(x)``, if that is at hand already.
        """
        subject = self.covariate_tower(self.first(self.encode(x) if encoded is None else encoded))
        subject, time = subject.unsqueeze(1), time.unsqueeze(2)
        size = 1 + _CACHED_VALUES // (time.shape[1] * subject.shape[2])
        if self.training or x.shape[0] <= size or not x.is_cpu:
            return self.shared(subject + self.time_tower(time)).squeeze(2)
        # A few subjects at once keep the hidden layer in the CPU's cache.
        shared = time.shape[0] == 1
        moments = (
            repeat(self.time_tower(time)) if shared else map(self.time_tower, time.split(size))
        )
        parts = zip(subject.split(size), moments, strict=False)
        return torch.cat([self.shared(part + moment) for part, moment in parts]).squeeze(2)


class ConcatNet(SplitNet):
    """The paper's A1: one perceptron on the covariates and time together.

    Parameters
    ----------
    in_features
        The number of covariates.
    width, depth
        Units in each hidden layer, and the number of hidden layers.
    activation
        A module class, such as ``torch.nn.SELU``.
    layer_norm
        Whether to normalise before each activation.
    dropout
        The share of hidden units dropped in training, in each hidden layer but the last of several.
    n_quantiles
        `DHA` standardises the covariates and adds this many piecewise-linear features for each
        continuous one. None passes the covariates as they are.
    """

    def __init__(
        self,
        in_features: int,
        width: int = 64,
        depth: int = 2,
        *,
        activation: Callable[[], nn.Module] = nn.SiLU,
        layer_norm: bool = False,
        dropout: float = 0.2,
        n_quantiles: int | None = 8,
    ) -> None:
        check_count(depth, "depth")
        super().__init__(
            in_features, width, 0, depth, width, activation, layer_norm, dropout, n_quantiles
        )
        self.arguments = plain_arguments(locals())


class TwoTowerNet(SplitNet):
    """The paper's A2: a covariate tower and a time tower that feed shared layers.

    Parameters
    ----------
    in_features, width, activation, layer_norm, dropout, n_quantiles
        As in `ConcatNet`. The time tower has no dropout.
    depth
        Hidden layers in each tower, and shared ones.
    time_width
        Units in each layer of the time tower.
    """

    def __init__(
        self,
        in_features: int,
        width: int = 64,
        depth: int = 1,
        *,
        time_width: int = 16,
        activation: Callable[[], nn.Module] = nn.SiLU,
        layer_norm: bool = False,
        dropout: float = 0.2,
        n_quantiles: int | None = 8,
    ) -> None:
        check_count(depth, "depth")
        check_count(time_width, "time_width")
        super().__init__(
            in_features,
            width,
            depth,
            depth,
            time_width,
            activation,
            layer_norm,
            dropout,
            n_quantiles,
        )
        self.arguments = plain_arguments(locals())


class SequenceEncoder(nn.Module):
    """A GRU that turns a padded history into a covariate tower's output.

    Use it as ``DHA(SequenceEncoder(channels)).fit((histories, lengths), target)``. A history
    must end by the row's entry: a later measurement would leak the outcome.

    Parameters
    ----------
    in_features
        Measurements at each step.
    width, depth
        Units in each recurrent layer, and the number of layers.
    """

    def __init__(self, in_features: int, width: int = 32, depth: int = 1) -> None:
        super().__init__()
        self.gru = nn.GRU(in_features, width, depth, batch_first=True)
        self.arguments = plain_arguments(locals())

    def forward(
        self, histories: Tensor, lengths: Tensor | None = None, static: Tensor | None = None
    ) -> Tensor:
        """Return the state after each subject's last real step.

        Parameters
        ----------
        histories : shape (n, steps, in_features)
            Oldest step first, padded at the end with any finite value.
        lengths : shape (n,), optional
            Real steps in each history, from 0 to `steps`. The default is all of them.
        static : shape (n, p), optional
            Covariates to append to the state.

        Returns
        -------
        Tensor of shape (n, width + p)
        """
        # A state never depends on later steps, so the padding needs no mask.
        states = nn.functional.pad(self.gru(histories)[0], (0, 0, 1, 0))
        if lengths is None:
            last = states[:, -1]
        else:
            lengths = lengths.reshape(-1).long()
            if ((lengths < 0) | (lengths > histories.shape[1])).any():
                raise ValueError(f"lengths must be from 0 to the {histories.shape[1]} steps given.")
            last = states[torch.arange(len(states), device=states.device), lengths]
        return last if static is None else torch.cat([last, static.reshape(len(last), -1)], dim=1)
