"""The training losses, as modules that also work in a plain torch loop."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._data.checks import check_count
from pycox_dha._maths.weights import HarmonicWeights

__all__ = ["DHALoss", "HarmonicCoxPHLoss"]

_TINY = 1e-30


class DHALoss(nn.Module):
    r"""The negative full log-likelihood of a softplus hazard, by importance sampling.

    With :math:`\lambda_k = \mathrm{softplus}(\Phi_k)`, a row with cause :math:`k` costs

    .. math:: -\log \lambda_k(t) + \frac{t - s}{M} \sum_{j=1}^M \sum_c \lambda_c(\tilde t_j),

    where :math:`s` is its entry, the :math:`\tilde t_j` are drawn from :math:`(s, t]`, and a
    censored row has no first term. The value and its gradient are unbiased. After ``eval()``
    the draws give way to Gauss-Legendre nodes, so the loss is deterministic.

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
    >>> loss = DHALoss()
    >>> times = loss.times(durations)
    >>> loss(net(x, times), durations, events).backward()
    """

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
        self, durations: Tensor, entry: Tensor | None = None, widths: Tensor | None = None
    ) -> Tensor:
        """Return where to evaluate the net, shape (n, 1 + M): the event, then the draws.

        The arguments are as in `forward`.
        """
        stop = durations.reshape(-1, 1)
        stop = stop if stop.is_floating_point() else stop.float()
        if self.training:
            draws = stop.new_empty(len(stop), 1 + self.n_time_samples).uniform_()
            place, draws = draws[:, :1], draws[:, 1:]
            if self.sampler == "stratified":
                slices = torch.arange(self.n_time_samples, device=stop.device)
                draws = (draws + slices) / self.n_time_samples
        else:
            place = stop.new_full((1, 1), 0.5)
            draws = _gauss_legendre(self.n_nodes, stop.dtype, stop.device)[0]
        event = stop if widths is None else torch.addcmul(stop, widths.reshape(-1, 1), place)
        if entry is None:
            return torch.cat([event, stop * draws], dim=1)
        return torch.cat([event, torch.lerp(entry.reshape(-1, 1).to(stop), stop, draws)], dim=1)

    def forward(
        self,
        phi: Tensor,
        durations: Tensor,
        events: Tensor,
        entry: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        widths: Tensor | None = None,
        log_risk: Tensor | None = None,
    ) -> Tensor:
        """Return the mean over rows of `weights` times the row's loss.

        Parameters
        ----------
        phi : shape (n, 1 + M) or (n, 1 + M, n_causes)
            The net's output at `times`.
        durations, events, entry, weights : shape (n,) or (n, 1)
            The fields of a `Target`.
        widths : shape (n,), optional
            Marks an event as known only to lie within this long after its duration.
        log_risk : shape (n, 1 + M), optional
            What sets the harmonic weights. The default is the log of the hazard over the
            batch's events per unit of exposure.
        """
        size = self.n_time_samples if self.training else self.n_nodes
        events, exposure = events.reshape(-1), durations.reshape(-1)
        if phi.shape[:2] != (len(events), 1 + size):
            raise ValueError(
                f"phi has shape {tuple(phi.shape)}, but must be the net's output at "
                f"`loss.times(durations)`, of shape {(len(events), 1 + size)}."
            )
        if entry is not None:
            exposure = exposure - entry.reshape(-1)
        rates = F.softplus(phi)
        one_cause = phi.ndim == 2 or phi.shape[2] == 1
        total = rates.reshape(len(phi), -1) if one_cause else rates.sum(dim=2)
        at_event, at_draws = total.split([1, size], dim=1)
        own = at_event
        if not one_cause:
            own = rates[:, 0].gather(1, (events.long() - 1).clamp(min=0)[:, None])
        if widths is not None:
            # The chance of an event in the interval, per unit of its width.
            mass = at_event * widths.reshape(-1, 1) + 1e-7
            own = own * (torch.expm1(-mass) / -mass)
        event_weight = (events > 0).to(phi.dtype)[:, None]
        draw_weight = exposure[:, None] * (
            1 / size if self.training else _gauss_legendre(size, phi.dtype, phi.device)[1]
        )
        if weights is not None:
            weights = weights.reshape(-1, 1)
            event_weight, draw_weight = event_weight * weights, draw_weight * weights
        if self.reweighting.power:
            if log_risk is None:
                rate = event_weight.sum().clamp(min=0.5) / (draw_weight.expand_as(at_draws)).sum()
                log_risk = torch.log(total / rate + _TINY)
            log_weights = self.reweighting.log(log_risk.detach(), torch)
            harmonic = log_weights.flatten().softmax(0).view_as(log_weights) * log_weights.numel()
            event_weight, draw_weight = (
                event_weight * harmonic[:, :1],
                draw_weight * harmonic[:, 1:],
            )
        loss = (draw_weight * at_draws).sum() - (event_weight * torch.log(own + _TINY)).sum()
        return loss / len(events)


class HarmonicCoxPHLoss(nn.Module):
    r"""The negative Cox partial log-likelihood under harmonic-mean case weights.

    With :math:`w_i = 1 / (\exp(h_i - \bar h)^{\log_{10} \gamma} + \epsilon)`, detached,

    .. math:: -\frac{\sum_i w_i \delta_i (h_i - \log \sum_{t_j \ge t_i} w_j e^{h_j})}
                    {\sum_i w_i \delta_i}.

    Tied rows share one risk set (Breslow), and a batch with no events costs 0.
    ``gamma=1`` is the plain partial likelihood.
    """

    def __init__(self, gamma: float = 10.0, eps: float = 0.5) -> None:
        super().__init__()
        self.reweighting = HarmonicWeights(gamma, eps)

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
            log_weights = self.reweighting.log(risk - risk @ given / given.sum(), torch)
            log_weights = (log_weights + given.log()).log_softmax(0) + np.log(len(risk))
            counted = (events.reshape(-1)[order] > 0) & (given > _TINY)
            event_weights = log_weights.masked_fill(~counted, -1e30).softmax(0) * counted
            last_tied = torch.searchsorted(descending, descending, right=True) - 1
        at_risk = torch.logcumsumexp(scores + log_weights, 0).index_select(0, last_tied)
        return event_weights @ (at_risk - scores)


@lru_cache
def _gauss_legendre(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return nodes and weights on (0, 1), shape (2, size)."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return torch.tensor(np.stack([nodes + 1, weights]) / 2, dtype=dtype, device=device)
