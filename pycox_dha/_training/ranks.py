"""The processes that train one model together under torchrun. One process is the plain case."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

Scoring = Callable[[Any], dict[str, Tensor]]


def default_device() -> torch.device:
    """Return the GPU if there is one, and under torchrun this process's own."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


class _Step(nn.Module):
    """A whole step as one forward pass, so that it may call the net in any way."""

    def __init__(self, module: nn.Module, score: Scoring) -> None:
        super().__init__()
        self.module, self.score = module, score

    def forward(self, batch: Any) -> dict[str, Tensor]:
        scores = self.score(batch)
        return {k: v if k == "loss" else torch.as_tensor(v).detach() for k, v in scores.items()}


class Ranks:
    """Collective steps, which every process must take in the same order."""

    def __init__(self, enabled: bool, device: torch.device | None = None) -> None:
        launched = dist.is_available() and dist.is_torchelastic_launched()
        if enabled and launched and device is not None and device.type == "cuda":
            torch.cuda.set_device(device)  # or every process would also occupy the first GPU
        if enabled and launched and not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        joined = enabled and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # Flags travel over gloo, so that agreeing on them never waits for a GPU.
        self._group = None
        if self.size > 1 and "gloo" not in dist.get_backend():
            self._group = dist.new_group(backend="gloo")

    def gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over processes, on the CPU."""
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values, group=self._group)
        return values

    def any(self, flag: Any) -> bool:
        """Return whether any process raises `flag`."""
        return bool(flag if self.size == 1 else self.sum(torch.tensor(int(bool(flag)))))

    def together(self, module: nn.Module, score: Scoring) -> Scoring:
        """Return `score`, made to average the gradients of `module` over the processes."""
        if self.size == 1:
            return score
        # Which parameters a step uses may change, as in a net that skips layers at random.
        return DistributedDataParallel(_Step(module, score), find_unused_parameters=True)

    def share_buffers(self, module: nn.Module) -> None:
        """Give every process rank 0's running statistics."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def in_step[T](
        self, batches: Iterable[T], stopped: Callable[[], bool]
    ) -> Iterator[tuple[T, float]]:
        """Yield ``(batch, share)`` until every process runs out, or one has `stopped`.

        A process that has run out repeats its last batch with a share of 0, so that all take the
        same steps and their optimisers stay identical.
        """
        iterator = iter(batches)
        last: Any = None
        while True:
            batch = next(iterator, None)
            flags: Any = [int(batch is not None), int(stopped())]
            if self.size > 1:
                flags = self.sum(torch.tensor(flags)).tolist()
            if flags[1] or not flags[0]:
                return
            last = last if batch is None else batch
            yield last, 0.0 if batch is None else self.size / flags[0]
