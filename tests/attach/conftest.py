import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from models import greedy, write_frozen
from sidecar_process import Sidecar

QUESTIONS = [f"A frozen question, number {n}" for n in range(40)]


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="package")
def reading(models, tmp_path_factory):
    """A sidecar whose answers are what the starting model says, so that any other weights hold."""
    folder = tmp_path_factory.mktemp("reading")
    answers = [f"x{text.encode().hex()}" for text in greedy(models / "start", QUESTIONS, 4)]
    frozen = write_frozen(folder / "frozen.jsonl", QUESTIONS, answers)
    (folder / "grade.py").write_text(
        "def same(completion, answer): return completion.encode().hex() == answer[1:]"
    )
    flags = f"--model {models}/start --frozen {frozen} --grader {folder}/grade.py:same --max-tokens 4"
    running = Sidecar(folder, *flags.split(), "--engine=transformers", "--dtype=float32").start()
    yield running
    running.stop(signal.SIGKILL)


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """Runs a script on two gloo ranks, and returns what they print."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launch.split(), "--local-addr=127.0.0.1"]
    return lambda *words: subprocess.check_output([*command, *map(str, words)], text=True, cwd=tmp_path)


@pytest.fixture
def local_dashboards(tmp_path, monkeypatch):
    """The folder to which TensorBoard, Trackio and W&B write, with nothing sent anywhere."""
    folder = tmp_path / "dashboards"
    folder.mkdir()
    for name in [name for name in os.environ if name.startswith(("TRACKIO_", "WANDB_"))]:
        monkeypatch.delenv(name)
    for name in ("TENSORBOARD_LOGGING", "TENSORBOARD", "TRACKIO", "WANDB", "WANDB_CACHE", "WANDB_CONFIG"):
        monkeypatch.setenv(f"{name}_DIR", str(folder / name.partition("_")[0].lower()))
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Trackio reads its variable when it is imported, and TRL may have done that already.
    for module in ("trackio", "trackio.utils", "trackio.sqlite_storage"):
        monkeypatch.setattr(f"{module}.TRACKIO_DIR", folder / "trackio")
    import wandb

    (folder / "wandb").mkdir()
    unmonitored = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
    wandb.setup(wandb.Settings(mode="offline", console="off", silent=True, **unmonitored))
    yield folder
    wandb.teardown()
