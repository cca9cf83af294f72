"""The training losses, as modules that also work in a plain torch loop."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._data.checks import check_count
from pycox_dha._maths.likelihood import event_density
from pycox_dha._maths.weights import AUTO_GAMMAS, Gamma, HarmonicWeights, needed_events

__all__ = ["DHALoss", "HarmonicCoxPHLoss"]

_TINY = 1e-30
_Pieces = tuple[tuple[float, ...], tuple[int, ...]]


class DHALoss(nn.Module):
    r"""The negative full log-likelihood of a softplus hazard, by importance sampling.

    With :math:`\lambda_k = \mathrm{softplus}(\Phi_k)`, a row with cause :math:`k` costs

    .. math:: -\log \lambda_k(t) + \frac{t - s}{M} \sum_{j=1}^M \sum_c \lambda_c(\tilde t_j),

    where :math:`s` is its entry, the :math:`\tilde t_j` are drawn from :math:`(s, t]`, and a
    censored row has no first term. The value and its gradient are unbiased. After ``eval()``
    the draws give way to Gauss-Legendre nodes, so the loss is deterministic.

    For an event that is known only to lie in :math:`(t, u]`, the first term becomes

    .. math:: -\log \int_t^u \lambda_k(v) \exp\Big(-\int_t^v \sum_c \lambda_c\Big) dv,

    from one draw in each of several equal slices of the interval.

    Parameters
    ----------
    n_time_samples
        Draws a row, :math:`M`.
    sampler
        "stratified" for one draw in each of :math:`M` equal slices, or "uniform".
    gamma, eps
        Harmonic-mean reweighting of each moment by its hazard. ``gamma=1`` is none.
    n_nodes
        Quadrature nodes a row after ``eval()``.

    Examples
    --------
    >>> import torch
    >>> from pycox_dha.nets import TwoTowerNet
    >>> x, durations, events = torch.randn(8, 3), torch.rand(8), torch.ones(8)
    >>> net, loss = TwoTowerNet(3), DHALoss()
    >>> loss(net(x, loss.times(durations)), durations, events).backward()

    For events that lie between two visits:

    >>> lower, upper = durations, durations + 0.5
    >>> loss(net(x, loss.times(lower, upper=upper)), lower, upper=upper).backward()
    """

    # For a hazard that jumps: the times of the jumps, and the nodes in each piece that they cut.
    pieces: _Pieces | None = None

    def __init__(
        self,
        n_time_samples: int = 3,
        sampler: str = "stratified",
        gamma: float = 1.0,
        eps: float = 0.5,
        n_nodes: int = 8,
    ) -> None:
        super().__init__()
        if sampler not in ("stratified", "uniform"):
            raise ValueError(f"sampler must be 'stratified' or 'uniform', but is {sampler!r}.")
        self.n_time_samples = check_count(n_time_samples, "n_time_samples")
        self.sampler = sampler
        self.reweighting = HarmonicWeights(gamma, eps)
        self.n_nodes = check_count(n_nodes, "n_nodes")

    def times(
        self,
        durations: Tensor,
        entry: Tensor | None = None,
        widths: Tensor | None = None,
        *,
        upper: Tensor | None = None,
        n_slices: int = 6,
    ) -> Tensor:
        """Return where to evaluate the net, shape (n, J + M): the event, then the draws.

        J is `n_slices` with `upper` or `widths`, and otherwise 1.

        Parameters
        ----------
        durations, entry : shape (n,) or (n, 1)
            When each row's follow-up ends, and when it starts.
        widths, upper : shape (n,), optional
            Either one makes `durations` the lower bounds of the events, as in `forward`.
        n_slices
            Draws in each event's interval.
        """
        stop = durations.reshape(-1, 1)
        stop = stop if stop.is_floating_point() else stop.float()
        if upper is not None:
            stop, widths = _interval(stop, upper, entry)
        if self.training:
            draws = stop.new_empty(len(stop), 1 + self.n_time_samples).uniform_()
            place, draws = draws[:, :1], draws[:, 1:]
            if self.sampler == "stratified":
                slices = torch.arange(self.n_time_samples, device=stop.device)
                draws = (draws + slices) / self.n_time_samples
            if widths is not None and n_slices > 1:
                # Mirrored in every other slice, the draws integrate a straight line exactly.
                slices = torch.arange(n_slices, device=stop.device)
                place = (slices + torch.where(slices % 2 == 0, place, 1 - place)) / n_slices
        else:
            place = _gauss_legendre(n_slices, stop.dtype, stop.device)[0]
            draws = self._quadrature(stop, entry)[0]
        event = stop if widths is None else torch.addcmul(stop, widths.reshape(-1, 1), place)
        if entry is None:
            return torch.cat([event, stop * draws], dim=1)
        return torch.cat([event, torch.lerp(entry.reshape(-1, 1).to(stop), stop, draws)], dim=1)

    def forward(
        self,
        phi: Tensor,
        durations: Tensor,
        events: Tensor | None = None,
        entry: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        upper: Tensor | None = None,
        widths: Tensor | None = None,
        log_risk: Tensor | None = None,
    ) -> Tensor:
        """Return the mean over rows of `weights` times the row's loss.

        Parameters
        ----------
        phi : shape (n, J + M) or (n, J + M, n_causes)
            The net's output at `times`.
        durations, events, entry, weights : shape (n,) or (n, 1)
            The fields of a `Target`.
        upper : shape (n,), optional
            Makes `durations` lower bounds: the event lies in ``(durations, upper]``, with `inf`
            for no event yet. `events` is then needed only to name the causes.
        widths : shape (n,), optional
            The same as ``upper - durations``, with each chance taken per unit of its width.
        log_risk : shape (n, J + M), optional
            What sets the harmonic weights. The default is the log of the hazard over the
            batch's events per unit of exposure.
        """
        n_nodes = self.n_nodes if self.pieces is None else sum(self.pieces[1])
        size, stop = self.n_time_samples if self.training else n_nodes, durations.reshape(-1, 1)
        one_cause = phi.ndim == 2 or phi.shape[2] == 1
        if upper is not None:
            stop, widths = _interval(stop.to(phi), upper, entry)
            seen = upper.isfinite().reshape(-1)
            events = seen if events is None and one_cause else events
            if events is not None and ((events.reshape(-1) > 0) != seen).any():
                raise ValueError("events is the cause, and must be 0 just where upper is inf.")
            if phi.shape[1] == 1 + size and widths.any():
                raise ValueError("Give `upper` to `times` too, with `n_slices` above 1.")
        if events is None:
            raise TypeError("The loss needs `events`, unless there is one cause and `upper`.")
        events, n_slices = events.reshape(-1), 1 if widths is None else phi.shape[1] - size
        if phi.shape[:2] != (len(events), max(n_slices, 1) + size):
            raise ValueError(
                f"phi has shape {tuple(phi.shape)}, but must be the net's output at "
                f"`loss.times(durations)`, of shape {(len(events), max(n_slices, 1) + size)}."
            )
        rates = F.softplus(phi)
        total = rates.reshape(len(phi), -1) if one_cause else rates.sum(dim=2)
        own, at_draws = total.split([n_slices, size], dim=1)
        within = own = own if n_slices == 1 else own * self._shares(n_slices, phi)
        if not one_cause:
            cause = (events.long() - 1).clamp(min=0)[:, None, None].expand(-1, n_slices, 1)
            own = rates[:, :n_slices].gather(2, cause)[..., 0] * self._shares(n_slices, phi)
        if widths is None:
            density = own[:, 0]
        elif one_cause and n_slices > 1:  # for which only the whole interval's hazard matters
            whole = own.sum(dim=1, keepdim=True)
            density = event_density(whole, whole * widths.reshape(-1, 1), torch)
        else:
            density = event_density(own, within * widths.reshape(-1, 1), torch)
        log_event = torch.log(density + _TINY)
        if upper is not None and widths is not None:
            log_event = log_event + torch.where(widths > 0, widths, 1).log()[:, 0]

        exposure = stop if entry is None else stop - entry.reshape(-1, 1)
        shares = 1 / size if self.training else self._quadrature(stop.to(phi), entry)[1]
        event_weight, draw_weight = (events > 0).to(phi.dtype), exposure * shares
        if weights is not None:
            event_weight = event_weight * weights.reshape(-1)
            draw_weight = draw_weight * weights.reshape(-1, 1)
        if self.reweighting.power:
            if log_risk is None:
                rate = event_weight.sum().clamp(min=0.5) / (draw_weight.expand_as(at_draws)).sum()
                log_risk = torch.log(total / rate + _TINY)
            log_weights = self.reweighting.log(log_risk.detach(), torch)
            harmonic = log_weights.flatten().softmax(0).view_as(log_weights) * log_weights.numel()
            at_event, at_draws_weight = harmonic.split([n_slices, size], dim=1)
            if n_slices > 1:  # the mean over the interval, by where its hazard lies
                at_event = at_event * F.normalize(within.detach() + _TINY, 1, eps=_TINY)
            event_weight = event_weight * at_event.sum(dim=1)
            draw_weight = draw_weight * at_draws_weight
        return ((draw_weight * at_draws).sum() - (event_weight * log_event).sum()) / len(events)

    def _shares(self, size: int, like: Tensor) -> Tensor | float:
        """Return the share of a span that each of `size` draws or nodes stands for."""
        return 1 / size if self.training else _gauss_legendre(size, like.dtype, like.device)[1]

    def _quadrature(self, stop: Tensor, entry: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return nodes and weights as shares of ``(entry, stop]``, with a rule for each piece."""
        if self.pieces is None:
            nodes, weights = _gauss_legendre(self.n_nodes, stop.dtype, stop.device)
            return nodes, weights
        rule = _piecewise_rule(self.pieces, stop.dtype, stop.device)
        start = 0 if entry is None else entry.reshape(-1, 1).to(stop)
        low, high = ((rule[:2, None] - start) / (stop - start + _TINY)).clamp(0, 1)
        return torch.lerp(low, high, rule[2]), (high - low) * rule[3]


class HarmonicCoxPHLoss(nn.Module):
    r"""The negative Cox partial log-likelihood under harmonic-mean case weights.

    With :math:`w_i = 1 / (\exp(h_i - \bar h)^{\log_{10} \gamma} + \epsilon)`, detached,

    .. math:: -\frac{\sum_i w_i \delta_i (h_i - \log \sum_{t_j \ge t_i} w_j e^{h_j})}
                    {\sum_i w_i \delta_i}.

    Tied rows share one risk set (Breslow), and a batch with no events costs 0.

    Parameters
    ----------
    gamma
        1 gives the plain partial likelihood. ``"auto"`` sees one batch at a time, and takes the
        largest value up to 10 under whose weights that batch's events are still worth 35.
    eps
        The term that bounds the weights.
    """

    def __init__(self, gamma: Gamma = "auto", eps: float = 0.5) -> None:
        super().__init__()
        self.reweighting, self.by_batch = HarmonicWeights.strongest(gamma, eps), gamma == "auto"

    def forward(
        self,
        log_h: Tensor,
        durations: Tensor,
        events: Tensor,
        entry: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        log_risk: Tensor | None = None,
    ) -> Tensor:
        """Return the loss of a batch.

        Parameters
        ----------
        log_h : shape (n,) or (n, 1)
            The net's scores.
        durations, events, entry, weights : shape (n,) or (n, 1)
            The fields of a `Target`. Delayed `entry` is refused.
        log_risk : shape (n,) or (n, 1), optional
            The scores that set the harmonic weights. The default is `log_h`.
        """
        if entry is not None:
            raise ValueError(
                "HarmonicCoxPHLoss does not take `entry`. Use DHA or HarmonicCoxFitter."
            )
        if log_h.numel() != durations.numel():
            raise ValueError(f"The net must give one score a row, not shape {tuple(log_h.shape)}.")
        descending, order = torch.sort(-durations.reshape(-1))
        scores = log_h.reshape(-1).index_select(0, order)
        with torch.no_grad():
            risk = scores if log_risk is None else log_risk.reshape(-1)[order]
            given = torch.ones_like(risk) if weights is None else weights.reshape(-1)[order]
            given = given.to(risk).clamp(min=_TINY)
            counted = (events.reshape(-1)[order] > 0) & (given > _TINY)
            log_weights = self._log_weights(risk - risk @ given / given.sum(), given.log(), counted)
            log_weights = log_weights.log_softmax(0) + np.log(len(risk))
            event_weights = log_weights.masked_fill(~counted, -1e30).softmax(0) * counted
            last_tied = torch.searchsorted(descending, descending, right=True) - 1
        at_risk = torch.logcumsumexp(scores + log_weights, 0).index_select(0, last_tied)
        return event_weights @ (at_risk - scores)

    def _log_weights(self, risk: Tensor, log_given: Tensor, counted: Tensor) -> Tensor:
        if not self.by_batch:
            return self.reweighting.log(risk, torch) + log_given
        powers = risk.new_tensor(np.log10(AUTO_GAMMAS))[:, None]
        each = self.reweighting.log(powers * risk, torch) + log_given
        shares = each.masked_fill(~counted, -1e30).softmax(1)
        enough = (shares.square().sum(dim=1) * needed_events(1) <= 1) | (powers[:, 0] == 0)
        return each.index_select(0, enough.int().argmax()[None])[0]


def _interval(lower: Tensor, upper: Tensor, entry: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the lower bounds, no earlier than `entry`, and the widths, each of shape (n, 1)."""
    upper = upper.reshape(-1, 1).to(lower)
    lower = lower if entry is None else torch.maximum(lower, entry.reshape(-1, 1).to(lower))
    if (bad := ~(lower <= upper) | lower.isinf() | (lower < 0)).any():
        raise ValueError(
            f"Row {int(bad.nonzero()[0, 0])} has bounds that are missing, negative or reversed. "
            "The event lies in (lower, upper], after any entry, and upper is inf if there is none."
        )
    return lower, torch.where(upper.isinf(), 0, upper - lower)


@lru_cache
def _gauss_legendre(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return nodes and weights on (0, 1), shape (2, size)."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return torch.tensor(np.stack([nodes + 1, weights]) / 2, dtype=dtype, device=device)


@lru_cache
def _piecewise_rule(pieces: _Pieces, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the start and end of each node's piece, and its `_gauss_legendre`, shape (4, M)."""
    jumps, sizes = pieces
    edges = np.repeat([[0, *jumps], [*jumps, np.inf]], sizes, axis=1)
    rules = torch.cat([_gauss_legendre(size, dtype, device) for size in sizes], dim=1)
    return torch.cat([rules.new_tensor(edges), rules])
