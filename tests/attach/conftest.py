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
