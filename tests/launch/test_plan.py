import sys

import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import ServeSettings
from holdlight_sidecar.settings import load_settings
from holdlight_sidecar.sweeps.launch.outputs import Outputs
from holdlight_sidecar.sweeps.launch.plan import Plan, default_name, share_gpus


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--seeds 7,x -- true", "whole numbers"),
        ("--seeds 7,07 -- true", "given twice"),
        ("--seeds 7 --", "give the trainer's command"),
        ("--seeds 7 -- no-such-trainer", "not a program"),
        ("--seeds 7 --name ../up -- true", "names a folder"),
        ("--seeds 7 --jobs 0 -- true", "at least 1"),
        ("--seeds 7,8 --jobs 2 --trainer-gpus 0 -- true", "--jobs 2"),
        ("--seeds 7 --trainer-gpus 0,1,2 --gpus-per-seed 2 -- true", "do not divide"),
        ("--seeds 7 --trainer-gpus 0,1 --gpu 1 --model m --frozen f -- true", "GPU 1 is the sidecar's"),
        ("--seeds 7 --env sk-private-key -- true", "NAME=VALUE"),
        ("--seeds 7 --env OPENAI_API_KEY=sk-private-key -- true", "--env-from"),
        ("--seeds 7 --env HOLDLIGHT_SEED=1 -- true", "sets that itself"),
        ("--seeds 7 --env-from API_KEY=UNSET_{seed} -- true", "UNSET_7 is not set"),
        ("--seeds 7 --axes score -- true", "never decides"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", *flags.split()]) == 2
    message = capsys.readouterr().err
    assert said in message
    assert "sk-private" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python examples/gepa_search.py --seed {seed}", "gepa_search"),
        ("torchrun --nproc-per-node 2 train.py", "train"),
        ("python -m verl.trainer.main_ppo reward=my.py", "verl.trainer.main_ppo"),
        ("/bin/holdlight-train --reward mine.py:correct", "holdlight-train"),
    ],
)
def test_a_sweep_is_named_after_what_it_runs(command, name):
    assert default_name(command.split()) == name


def test_the_digest_follows_the_script_but_not_the_seeds_or_keys(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("rate = 1")

    def digest(seeds=(1,), key="a", **values):
        return Plan("s", seeds, [sys.executable, str(script)], 1, {"K": key}, values, {"KEY": "K"}).digest()

    first = digest()
    assert digest(seeds=(1, 2), key="b") == first != digest(RATE="2")
    script.write_text("rate = 2")
    assert digest() != first


def test_a_seed_has_its_own_cache_and_gpus_and_none_of_the_sidecars_keys():
    inherited = {"HOLDLIGHT_OPERATOR_TOKEN": "o", "HOLDLIGHT_JUDGE_KEY": "j", "DSPY_CACHEDIR": "/cache"}
    environment = Plan("s", [1, 2], ["x"], 2, inherited, gpus=share_gpus("0,1,2,3", 2)).environment(2, 1)
    assert (environment["DSPY_CACHEDIR"], environment["CUDA_VISIBLE_DEVICES"]) == ("/cache/seed-2", "2,3")
    assert not {"HOLDLIGHT_OPERATOR_TOKEN", "HOLDLIGHT_JUDGE_KEY"} & environment.keys()


def test_only_one_launcher_runs_a_sweep(tmp_path):
    with Outputs(tmp_path, ()).claim(), pytest.raises(InputError, match="running already"):
        Outputs(tmp_path, ()).claim().__enter__()


def test_the_tail_shows_a_progress_bar_once(tmp_path):
    outputs = Outputs(tmp_path, ())
    outputs.begin(1)(" 1%\r 50%\r100%\r\nboom\n")
    assert outputs.tail(1) == ["100%", "boom"]


def test_settings_reach_the_sidecar_whole_and_are_remembered_without_secrets(tmp_path):
    flags = {
        "data": tmp_path,
        "model": "m",
        "frozen": "f.csv",
        "stop": ["\n", "[1]"],
        "chat_template": False,
        "system_prompt": "",
        "template_option": ["enable_thinking=false"],
        "checkpoint_root": ["/a b"],
        "webhook": "http://127.0.0.1:1/private",
        "listen": "127.0.0.1:1",
        "metrics": "off",
    }
    settings = load_settings(flags, {})
    sent = ServeSettings.of(settings)
    assert load_settings({}, sent.variables()) == settings
    sent.remember()
    recalled = ServeSettings.of(load_settings({"data": tmp_path}, {})).as_before()
    assert load_settings({}, recalled.variables()) == settings.model_copy(update={"webhook": None})
