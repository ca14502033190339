"""The stream, driven by a client that shares no code with ours."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from holdlight.channel import state_folder

WIRE = Path(__file__).parents[2] / "docs/wire.md"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_documented_call_is_stored_once_and_hears_its_verdict(shared_sidecar, tmp_path):
    (tmp_path / ".local/state").mkdir(parents=True)
    (tmp_path / ".local/state/holdlight").symlink_to(state_folder())
    snippet = re.search(r"```sh\n(grpcurl.*?)```", WIRE.read_text(), re.DOTALL)[1]
    command = ["bash", "-c", snippet.replace("127.0.0.1:7411", shared_sidecar.address)]
    for _ in range(2):
        said = subprocess.check_output(command, env={"HOME": tmp_path, "PATH": os.environ["PATH"]}, text=True)
        assert re.findall(r'"durable_?[tT]hrough": "(\d+)"', said)[-1] == "3"
        assert '"reason": "baseline"' in said
    run = shared_sidecar.status("run-1")
    assert (run.rollouts, run.reads, run.verdict.score.value, run.ended) == (1, 1, 0.5, True)
