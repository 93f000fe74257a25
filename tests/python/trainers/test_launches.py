"""The trainers in processes that their launchers start. One test downloads from the hub."""

import json
import os
import subprocess
import sys

import pytest
import transformers

import fine_tuning

pytestmark = [pytest.mark.usefixtures("with_gradients"), pytest.mark.filterwarnings("ignore")]


def python(*words, folder):
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, cwd=folder, env=os.environ | quiet
    )
    assert done.returncode == 0, done.stderr


def test_both_fine_tune_minilm_under_torchrun_to_one_processs_losses(tmp_path):
    expected = {
        "transformers": fine_tuning.with_transformers(tmp_path, transformers.Trainer, 1),
        "lightning": fine_tuning.with_lightning(tmp_path, "auto", 1),
    }
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    python(*torchrun.split(), *meeting.split(), fine_tuning.__file__, ".", folder=tmp_path)
    for rank in range(2):
        for name, (losses, held) in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            assert losses == pytest.approx(expected[name][0], abs=1e-5), name
            assert held == pytest.approx(expected[name][1] / 2, rel=0.01), name


SCRIPT = """
import sys
import torch
import strop

assert not {"lightning", "transformers"} & set(sys.modules) and not hasattr(strop, "fabric")
import lightning


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 3)

    def training_step(self, x):
        return self.layer(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


model, plain, data = Model(), Model(), torch.randn(8, 4)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=strop.lightning.Strategy(), max_epochs=2, logger=False
)
trainer.fit(model, torch.utils.data.DataLoader(data, 4))
assert trainer.world_size == 2 and model.layer.weight.shape[0] == 1
optimizer = plain.configure_optimizers()
for _ in range(2):
    optimizer.zero_grad()
    plain.training_step(data).backward()
    optimizer.step()
saved = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
torch.testing.assert_close(saved.state_dict(), plain.state_dict())
"""


def test_lightning_starts_the_ranks_itself(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    python("train.py", folder=tmp_path)
