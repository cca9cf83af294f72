"""Two real processes under torchrun, on loopback. Run as a script, this file is each of them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import simulate
import torch
import torchtuples as tt

from pycox_dha import DHA, HarmonicCoxPH, Target
from pycox_dha.nets import TwoTowerNet

X, TARGET = simulate.exponential(2001)
TEST = simulate.exponential(2000, 1)


class Skipping(torch.nn.Module):
    """Leaves out a layer at random, and so in one process and not the other."""

    def __init__(self):
        super().__init__()
        self.linear, self.block = torch.nn.Linear(3, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.linear(x)
        return (
            hidden if self.training and torch.rand(()) < 0.5 else hidden + self.block(hidden) / 10
        )


def with_spike(x, target):
    """Move the times of some subjects from (2, 4) to 4."""
    durations, events = target
    return np.where((x[:, 2] > 0) & (np.abs(durations - 3) < 1), 4, durations), events


def train(case, rank=None):
    tower = tt.practical.MLPVanilla(3, [8], 1, batch_norm=True, dropout=0.1)
    tower.unused = torch.nn.Linear(1, 1)
    model = {
        "arrays": lambda: DHA(TwoTowerNet(3), random_state=0),
        "spike": lambda: DHA(TwoTowerNet(3), random_state=0),
        "uneven": lambda: DHA(tower, gamma=3),
        "skipping": lambda: DHA(Skipping()),
        "cox": lambda: HarmonicCoxPH(tower),
        "cox_streams": lambda: HarmonicCoxPH(tower),
    }[case]()
    # Shards of different sizes, whose durations differ too.
    rows = slice(None) if rank is None else (np.arange(len(X)) % 3 + (TARGET[0] > 15) > 0) == rank
    shard = X[rows], Target(*TARGET).take(rows)
    if case == "uneven":
        model.fit(*shard, 128, 12, [tt.callbacks.EarlyStopping(patience=3)], verbose=False)
    elif case == "cox_streams":
        model.fit_dataloader(model.make_dataloader(shard, 128, True), 8, verbose=False)
    elif case == "spike":
        model.fit(X, with_spike(X, TARGET), verbose=False)
        assert model.module.stretches is not None
    else:
        model.fit(X, TARGET, verbose=case == "arrays")
    test = with_spike(*TEST) if case == "spike" else TEST[1]
    return {
        "weights": model.module.state_dict(),
        "curves": torch.from_numpy(model.predict_surv(TEST[0][:50])),
        "loss": model.score_in_batches(TEST[0], test)["loss"],
        "epochs": model.log.epoch,
    }


CASES = ["arrays", "spike", "uneven", "skipping", "cox", "cox_streams"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, *loopback, __file__, folder],
        env=os.environ
        | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        capture_output=True,
        text=True,
        timeout=280,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)], done.stdout


@pytest.mark.parametrize("case", CASES)
def test_processes_end_identical_and_level_with_one_process(launched, case):
    first, second = (results[case] for results in launched[0])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.manual_seed(0)
    alone = train(case)
    assert first["loss"] == pytest.approx(alone["loss"], abs=0.03)
    assert first["curves"].shape == alone["curves"].shape  # one index, from all the shards
    assert (first["curves"] - alone["curves"]).abs().mean() < 0.05


def test_only_the_first_process_logs(launched):
    results, output = launched
    assert output.count("train_loss") == results[0]["arrays"]["epochs"]


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    torch.save({case: train(case, rank) for case in CASES}, f"{sys.argv[1]}/{rank}.pt")
