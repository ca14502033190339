"""Taking a checkpoint home: `ship RUN@best`, `export` and `eval`, with real weights."""

import json
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

import holdlight
from models import edited_copy, greedy, write_frozen
from sidecar_process import Sidecar, eventually
from submitted import submit

pytestmark = pytest.mark.slow

PROMPTS = [f"What is {n} plus {n * n}?" for n in range(12)]
SYSTEM = 'Say "hi" \\ {{ then }} 好\n'


def train(running, name, source, levels, folder, **options):
    """Saves `source` at each step after the first, and rotates it away as a trainer would."""
    with holdlight.connect(running.address, run=name, **options) as run:
        for step, level in enumerate(levels):
            if step:
                run.checkpoint(step, shutil.copytree(source, folder / f"{name}-{step}"))
                assert run.flush()
                shutil.rmtree(folder / f"{name}-{step}")
            assert submit(run, step, level)
    eventually(lambda: running.status(run.id).ended)
    return run


def test_the_best_sustained_checkpoint_is_kept_and_gone_weights_are_refused(
    sidecar, models, holdlight_says, tmp_path
):
    running = sidecar()
    levels = [0.4, 0.5, 0.7, 0.72, 0.71, 0.7, 0.7, 0.69, 0.7, 0.69, 0.7, 0.2]
    train(running, "a", models / "other", levels, tmp_path)

    def say(*words, code=0):
        return holdlight_says(*words, "--data", running.data, code=code)

    assert "a@3 ships" in say("ship", "a@best", "--owner", "Ada")
    record = json.loads(say("export", "a@best", tmp_path / "best", "--json"))
    assert record == json.loads((tmp_path / "best/holdlight.json").read_text()) | {
        "path": str(tmp_path / "best")
    }
    scores = record["sets"]["scores"]
    assert (record["step"], scores["wear"]["selections"]) == (3, 1)
    assert scores["score"] == pytest.approx(0.72, abs=0.02)
    assert greedy(tmp_path / "best", PROMPTS[:2], 4) == greedy(models / "other", PROMPTS[:2], 4)
    assert "not an empty folder" in say("export", "a@best", tmp_path / "best", code=2)
    assert 1 < json.loads(say("export", "a@last-good", tmp_path / "good", "--json"))["step"] < 11

    for words in (["ship", "a@1", "--owner", "Ada"], ["export", "a@1", tmp_path / "gone"]):
        assert "are gone" in say(*words, code=2)
    say("runs", "free", "a", "--force")
    assert "are gone" in say("ship", "a@best", "--owner", "Ada", code=2)
    assert (len(running.sql("FROM shipments")), len(running.sql("FROM selections"))) == (1, 2)
    assert not [*tmp_path.glob("gone"), *tmp_path.glob(".holdlight-*/export")]


@pytest.fixture(scope="module")
def served(tmp_path_factory, models, private_state):
    """An engine with two sets. `own` is what the other model says, and `start` what the starting one does."""
    folder = tmp_path_factory.mktemp("exporting")
    (folder / "same.py").write_text(
        "def grade(completion, answer):\n    return completion.strip() == answer[1:-1]\n"
    )
    flags = ["--model", models / "start", "--engine", "transformers", "--grader", "same.py:grade"]
    for name, model in (("own", "other"), ("start", "start")):
        prompts = [f"{name}: {prompt}" for prompt in PROMPTS]
        answers = [f"<{text.strip()}>" for text in greedy(models / model, prompts, 4)]
        flags += ["--frozen", write_frozen(folder / f"{name}.jsonl", prompts, answers)]
    running = Sidecar(folder, *flags, "--grader-workers", 1, "--max-tokens", 4, "--temperature", 0).start()
    yield running
    running.stop(signal.SIGKILL)


@pytest.fixture(scope="module")
def exports(served, models, tmp_path_factory):
    """Each kind of checkpoint, exported, with what it should say."""
    from holdlight_sidecar.cli.main import main

    folder = tmp_path_factory.mktemp("exports")
    compiled = edited_copy(
        models / "other", folder / "compiled", lambda ts: {f"_orig_mod.{n}": t for n, t in ts.items()}
    )
    for file in compiled.glob("*"):  # a trainer that saves no tokenizer
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    saves = {
        "full": {"source": compiled},
        "adapter": {"source": models / "adapter"},
        "prompt": {"prompt": SYSTEM},
    }
    for name, save in saves.items():
        with holdlight.connect(served.address, run=name) as run:
            run.checkpoint(5, **save)
            assert run.wait(5, 240)
        assert main(["export", f"{name}@5", str(folder / name), "--data", str(served.data)]) == 0
    assert main(["export", "full@0", str(folder / "start"), "--connect", served.address]) == 0
    return {
        folder / "full": greedy(models / "other", PROMPTS, 4),
        folder / "adapter": greedy(models / "start", PROMPTS, 4, adapter=models / "adapter"),
        folder / "start": greedy(models / "start", PROMPTS, 4),
        folder / "prompt": None,
    }


def test_exports_load_with_from_pretrained(exports, models):
    from transformers import AutoTokenizer

    *weights, prompted = exports
    for folder in weights:
        assert greedy(folder, PROMPTS, 4) == exports[folder]
        assert list(json.loads((folder / "holdlight.json").read_text())["sets"]) == ["own", "start"]
    assert len({tuple(exports[folder]) for folder in weights}) == 3
    asked = [{"role": "user", "content": "Hi"}]
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (prompted, models / "start"))
    with_prompt = theirs.apply_chat_template([{"role": "system", "content": SYSTEM}, *asked])
    assert ours.apply_chat_template(asked) == with_prompt
    assert (prompted / "system_prompt.txt").read_text() == SYSTEM


IN_VLLM = """
import json, sys, vllm
llm = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**26)
chats = [[{"role": "user", "content": each}] for each in json.loads(sys.argv[2])]
replies = llm.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
print("\\nsaid:", json.dumps([each.outputs[0].text for each in replies]))
"""


@pytest.mark.vllm
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_a_merged_adapter_loads_in_vllm(exports, monkeypatch):
    quiet = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": "1",
    }
    for name, value in (
        quiet | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    ).items():
        monkeypatch.setenv(name, value)
    folder = next(each for each in exports if each.name == "adapter")
    done = subprocess.run(
        [sys.executable, "-c", IN_VLLM, folder, json.dumps(PROMPTS)], capture_output=True, text=True
    )
    assert "\nsaid:" in done.stdout, done.stderr[-3000:]
    assert json.loads(done.stdout.partition("\nsaid:")[2].splitlines()[0]) == exports[folder]


def test_eval_reads_on_every_set_and_pairs_with_any_read(served, exports, models, holdlight_says, tmp_path):
    def say(*words, code=0):
        return holdlight_says("eval", *words, "--data", served.data, code=code)

    facts = json.loads(say(models / "other", "--json"))
    own, start = facts["sets"].values()
    assert own["ci_low"] > 0 > start["ci_high"]
    assert own["n"] == start["n"] == len(PROMPTS)
    exported = next(each for each in exports if each.name == "adapter")
    same = json.loads(say(exported, "--against", "adapter@5", "--json"))
    assert [each["delta"] for each in same["sets"].values()] == [0, 0]
    assert "the starting model" in say(models / "adapter", "--name", "mine")
    assert "Set start" in holdlight_says("compare", "mine", facts["run"], "--data", served.data)

    partial = edited_copy(models / "other", tmp_path / "partial", lambda ts: dict(list(ts.items())[:-1]))
    assert "lacks" in say(partial, code=2)
    assert "no such folder" in say(tmp_path / "nowhere", code=2)
    assert "no run is called" in say(models / "other", "--against", "nobody", code=2)
    assert "settings of its own" in say(models / "other", "--max-tokens", 9, code=2)
    listed = json.loads(holdlight_says("runs", "disk", "--data", served.data, "--json"))["checkpoints"]
    assert {each["run"] for each in listed} <= {"full", "adapter"}


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_moe", "in_memory_names"),
        ("llama", "resized"),
        ("llama", "untied"),
        ("llama", "resized_lora"),
        ("gemma3", "text_model"),
        ("gemma3", "text_model_lora"),
        ("qwen3+fp8", "in_memory_names"),
    ],
)
def test_an_export_of_any_layout_computes_what_was_saved(family, kind, tmp_path, monkeypatch):
    import families
    from holdlight_sidecar.checkpoints.starting_model import StartingModel
    from holdlight_sidecar.checkpoints.weights import checkpoint_weights
    from holdlight_sidecar.engines.export import write_model

    families.inspect_in_this_process(monkeypatch)
    start = StartingModel(str(families.save_start(family, tmp_path / "start")))
    saved = families.save_checkpoint(start.folder, kind, tmp_path / "saved")
    (folder := tmp_path / "export").mkdir()
    write_model(start, checkpoint_weights(start, tmp_path / "saved"), folder, lambda *_: None)
    ours, theirs = (
        families.log_probabilities(each, list(range(5, 20))) for each in (families.load(folder), saved)
    )
    assert (ours - theirs).abs().max() < 1e-3
