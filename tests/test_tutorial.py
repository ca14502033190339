"""The tutorial's files and commands, run as written but for the port and the step numbers."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from holdlight_sidecar.log.folder import DataFolder
from sidecar_process import eventually

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


@pytest.fixture(params=["float32", "bfloat16"])
def typed(tmp_path, monkeypatch, request):
    """Saves the page's files in an empty folder, and returns a function that runs its next command.

    The default dtype depends on the processor, so the page must hold for both.
    """
    page = PAGE.read_text()
    for text, name in re.findall(r"```(?:python|toml)\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(f'dtype = "{request.param}"\n{text}' if name.endswith(".toml") else text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"LISTEN": "127.0.0.1:0", "METRICS": "off", "ENGINE": "transformers"}.items():
        monkeypatch.setenv(f"HOLDLIGHT_{name}", value)
    commands = re.findall(r"^\$ (.*)", page, re.MULTILINE)

    def run(start, numbers=None):
        command = commands.pop(0)
        assert command.startswith(start)
        for shown, ours in (numbers or {}).items():
            command, count = re.subn(shown, ours, command)
            assert count == 1
        done = subprocess.run(
            shlex.split(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        print(f"$ {command}\n{done.stdout}", flush=True)
        assert done.returncode == 0
        return done.stdout

    run.commands = commands
    return run


def status():
    [run] = json.loads(subprocess.check_output(["holdlight", "status", "--json"]))["runs"]
    return run


def verdict():
    return status()["verdict"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_tutorial_ends_in_a_hold_a_rollback_and_a_better_model(typed, tmp_path, monkeypatch):
    typed("python make_data.py")
    assert "numeric" in typed("holdlight frozen")
    cut_off = re.findall(r"(\d+)% of completions are cut off", typed("holdlight check"))
    assert max(map(int, cut_off)) <= 42, "too near the 50% at which `check` fails"

    with subprocess.Popen(shlex.split(typed.commands.pop(0))) as sidecar:
        try:
            address = eventually(DataFolder(tmp_path / "holdlight-data").live_address, timeout=600)
            monkeypatch.setenv("HOLDLIGHT_ADDRESS", address)

            typed("holdlight-train")
            assert verdict()["state"] != "hold"
            typed("holdlight-train")
            eventually(lambda: len({each["step"] for each in status()["sets"]}) == 1, timeout=600)
            held = verdict()
            assert (held["state"], held["stop"]) == ("hold", True)
            assert "hold" in typed("holdlight status")
            assert "“explains”" in typed("holdlight why")

            good = held["last_good_step"]
            later = [each for each in Path("out").glob("step-*") if int(each.name.split("-")[1]) > good]
            typed("rm", {"out/.*": " ".join(map(str, later))})
            typed("holdlight-train", {r"--steps \d+": f"--steps {good + 2}"})
            assert verdict()["state"] != "hold"
            assert verdict()["step"] == good + 2

            typed("holdlight export")
            typed("holdlight report")
        finally:
            sidecar.terminate()

    assert typed.commands == []
    assert (tmp_path / "model" / "model.safetensors").exists()
    record = json.loads((tmp_path / "model" / "holdlight.json").read_text())
    assert record["sets"]["sums"]["versus_baseline"]["delta"] > 0
