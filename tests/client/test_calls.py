"""What a trainer passes in is what the log holds."""

import argparse
import json
import math
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import save

import holdlight
from holdlight import encode
from holdlight.columns import copy_labels
from holdlight.config import flat_config
from holdlight.encode import BATCH_CHARACTERS, CUT_MARK, MAX_TEXT_CHARACTERS, RolloutBatches, scores_upload
from holdlight.redact import Redactor
from holdlight.v1 import trainer_pb2 as wire
from submitted import scores_at, submit, submit_all


@pytest.fixture
def run(shared_sidecar, request):
    with holdlight.connect(shared_sidecar.address, run=request.node.name[:200]) as connected:
        yield connected


@pytest.fixture
def stored(shared_sidecar, run):
    def column(name):
        assert run.flush()
        rows = shared_sidecar.sql(
            f"SELECT {name} AS v FROM rollouts WHERE run_id = ? ORDER BY seq, position", run.id
        )
        return [row["v"] for row in rows]

    return column


def test_lists_arrays_and_missing_rewards(run, stored):
    run.rollouts(0, prompts=("a", "b"), completions=np.array(["x", "y"]), rewards=np.float32([[1], [0.5]]))
    rewards, parts = [None, math.nan, math.inf], {"right": [True, None, 0], "short": np.arange(3)}
    run.rollouts(np.int64(1), prompts=["c"] * 3, completions=["z"] * 3, rewards=rewards, parts=parts)
    run.rollouts(2, prompts=["d"], completions=[""])
    run.rollouts(3, prompts=[], completions=[], rewards=[])
    assert stored("completion") == ["x", "y", "z", "z", "z", ""]
    assert stored("reward") == [1, 0.5, None, None, math.inf, None]
    assert stored("parts['right']") == [None, None, 1, None, 0, None]
    assert stored("step") == [0, 0, 1, 1, 1, 2]


@pytest.mark.slow
def test_tensors(run, stored):
    import torch

    rewards = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, requires_grad=True)
    run.rollouts(torch.tensor(4), prompts=["a", "b"], completions=["x", "y"], rewards=rewards)
    run.rollouts(5, prompts=["a", "b"], completions=["x", "y"], rewards=list(rewards.detach()))
    assert stored("reward") == [0.5, 2.0] * 2
    with pytest.raises(TypeError, match="decode tokens first"):
        run.rollouts(6, prompts=["a"], completions=torch.tensor([[1, 2]]))


def test_inputs_are_copied_before_the_call_returns(run, stored):
    chat = [{"role": "user", "content": [{"type": "text", "text": "é?"}]}]
    wanted, completions, rewards = json.dumps(chat, ensure_ascii=False), ["kept"], np.ones(1)
    run.rollouts(0, prompts=[chat], completions=completions, rewards=rewards)
    chat[0]["content"][0]["text"], completions[0], rewards[0] = "changed", "changed", 0
    assert (stored("prompt"), stored("completion"), stored("reward")) == ([wanted], ["kept"], [1])


def test_a_groups_chats_are_copied_whatever_they_hold(run, stored):
    def chat(content):
        return [{"role": "user", "content": content}]

    columns = [[chat("a"), chat("a"), chat(None), [], chat("a")], [chat(1), chat(True)]]
    wanted = [json.dumps(each) for column in columns for each in column] + [
        json.dumps(chat("array([0, 1])"))
    ] * 2
    for column in [*columns, [chat(np.arange(2)), chat(np.arange(2))]]:
        run.rollouts(0, prompts=column, completions=["c"] * len(column))
        column[0][0]["content"] = "changed"
    assert stored("prompt") == wanted


def test_awkward_text_poisons_no_batch(run, stored):
    completions = ["fine", "lone \ud83d", "nul \0 '); DROP TABLE events; --", "字" * 3_400_000]
    run.rollouts(0, prompts=["p"] * 4, completions=completions)
    assert stored("completion") == ["fine", "lone \\ud83d", *completions[2:]]


def test_batches_split_by_size():
    completions = ["字" * 10_000] * 200
    batches = RolloutBatches(7, ["p"] * 200, completions, range(200), {"part": range(200)})
    uploads = [batches.next_batch(), batches.next_batch()]
    assert batches.rows_left == 0
    assert max(upload.ByteSize() for upload in uploads) <= 3 * (BATCH_CHARACTERS + 10_000) + 2000
    assert [reward for upload in uploads for reward in upload.rollouts.parts[0].values] == list(range(200))


def test_text_past_the_limit_is_cut_and_marked():
    upload = RolloutBatches(0, ["p"], ["x" * (MAX_TEXT_CHARACTERS + 1)], (), {}).next_batch()
    assert upload.rollouts.completions[0][MAX_TEXT_CHARACTERS - 1 :] == "x" + CUT_MARK


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.rollouts(0, prompts=["a"], completions=["x", "y"]), ValueError, "prompts has 1, compl"),
        (lambda r: r.rollouts(0, prompts=["a"], completions=["x"], rewards=[]), ValueError, "rewards has 0"),
        (lambda r: r.rollouts(0, prompts="a", completions=["x"]), TypeError, "prompts must be a list"),
        (lambda r: r.rollouts(0, prompts=["a"], completions=["x"], rewards=["1"]), TypeError, "one number"),
        (lambda r: r.rollouts(0.5, prompts=[], completions=[]), TypeError, "whole number"),
        (lambda r: r.rollouts(-1, prompts=[], completions=[]), ValueError, "from 0"),
        (lambda r: r.scores(0, case_ids=[1], scores=[1, 0]), ValueError, "equal length"),
        (lambda r: r.checkpoint(0), ValueError, "either"),
        (lambda r: r.checkpoint(0, 3), TypeError, "save_pretrained"),
        (lambda r: r.rollback("unused"), holdlight.FetchError, "no good checkpoint"),
        (lambda _: holdlight.connect("nowhere", run="a"), ValueError, "HOST:PORT"),
        (lambda _: holdlight.connect("http://127.0.0.1:0/", run="a"), ValueError, "write 127.0.0.1:0$"),
        (lambda _: holdlight.connect(run="a", resume="id"), ValueError, "resume_step"),
    ],
)
def test_a_callers_mistake_raises_at_the_call(run, call, error, message):
    with pytest.raises(error, match=message):
        call(run)


def test_whole_numbers_are_one_id_however_they_are_spelled():
    spellings = [1, 1.0, "1", np.int64(1), np.float32(1), np.array(1.0)]
    assert copy_labels("ids", spellings) == ["1"] * 6
    assert copy_labels("ids", np.array([1, 2.5, np.nan])) == ["1", "2.5", ""]
    assert copy_labels("ids", ["1.0", "01"]) == ["1.0", "01"]


def test_the_longest_texts_of_a_read_lose_their_middles_to_fit_one_message(monkeypatch):
    monkeypatch.setattr(encode, "READ_TEXT_BYTES", 1000)
    chat = [{"role": "assistant", "content": "start" + "字" * 5000 + "end"}]
    read = wire.Scores(case_ids="abc", scores=[1, 0, 1])
    upload = scores_upload(read, ["p"] * 3, ["short \ud83d", chat, "x" * 5000])
    short, transcript, _ = upload.scores.completions
    assert short == "short \\ud83d"
    assert re.fullmatch(rf'.*"start字+{re.escape(CUT_MARK)}字+end"}}]', transcript)
    assert 980 < len("".join([*upload.scores.prompts, *upload.scores.completions]).encode()) <= 1000


def test_config_is_flat_and_has_no_secret_and_nothing_of_one_launch(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "an-opaque-value")
    config = argparse.Namespace(
        lr=1e-6,
        seed=3,
        output_dir="out/3",
        hub_token="anything",
        max_token_len=512,
        reward=len,
        judge={"apiKey": "x", "url": "https://me:pass@judge.test/v1?k=an-opaque-value"},
        tools=[{"name": "sh", "command": ["run", "--token", "x", "hf_" + "a" * 34]}],
    )
    assert flat_config(config) == {
        "lr": "1e-06",
        "max_token_len": "512",
        "reward": "len",
        "judge.url": "https://<REDACTED>@judge.test/v1?k=<REDACTED>",
        "tools.0.name": "sh",
        "tools.0.command": "[run, --token, <REDACTED>]",
    }


def test_connect_describes_the_run_and_announces_its_start(shared_sidecar, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    described = {"group": "dapo", "config": {"lr": 0.1}, "reads": 12, "start": tmp_path}
    with holdlight.connect(shared_sidecar.address, run="described", **described) as run:
        assert run.flush()
    info = shared_sidecar.status(run.id).info
    assert (info.group, dict(info.config), info.planned_reads) == ("dapo", {"lr": "0.1"}, 12)
    assert info.announces_start
    assert shared_sidecar.steps(run.id, "checkpoint_announced") == [0]


def test_secrets_reach_no_log(run, stored, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", 'with "quotes" inside')
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "not-a-secret")
    key = "-----BEGIN RSA PRIVATE KEY-----\nMIIE\nvQ==\n-----END RSA PRIVATE KEY-----"
    tokens = ["hf_" + "a" * 34, "sk-ant-" + "b" * 30, "ghp_" + "c" * 36, "AKIA" + "D" * 16, "AIza" + "e" * 35]
    secrets = ['with "quotes" inside', key, "xoxb-" + "1" * 12, "github_pat_" + "f" * 22, *tokens]
    texts = [f"env:\n{secret}\nnext" for secret in secrets]
    run.rollouts(0, prompts=texts, completions=[[{"role": "tool", "content": text}] for text in texts])
    harmless = (
        "not-a-secret: a task-specific-and-well-known-method, MASIA" + "A" * 16 + ", http://a.test:80/@b"
    )
    run.rollouts(1, prompts=[harmless], completions=['["postgres://me:pass@db.test"]'])
    assert stored("prompt") == ["env:\n<REDACTED>\nnext"] * len(secrets) + [harmless]
    *chats, url = map(json.loads, stored("completion"))
    assert [chat[0]["content"] for chat in chats] == ["env:\n<REDACTED>\nnext"] * len(secrets)
    assert url == ["postgres://<REDACTED>@db.test"]


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("PROMPT_KEY", "question", False),
        ("ANSWER_KEY", "reward_model.ground_truth", False),
        ("DATA_KEY", "gsm8k_v2_train", False),
        ("EOS_TOKEN", "<|endoftext|>", False),
        ("TOKEN_TYPE", "subword_level", False),
        ("POSTGRES_PASSWORD", "postgres", False),
        ("DB_PASSWORD", "correcthorse", True),
        ("JUDGE_API_KEY", "an-opaque-value", True),
        ("WANDB_KEY", "3f9a0c1be77d42aa", True),
        ("HOLDLIGHT_TOKEN", "kQw-_xZpLmNr", True),
    ],
)
def test_a_variable_is_redacted_only_if_it_looks_like_a_secret(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert Redactor()(f"a {value} here") == ("a <REDACTED> here" if is_secret else f"a {value} here")


def test_a_dip_holds_and_only_a_lasting_one_stops(run):
    verdicts = submit_all(run, [0.7, 0.7, 0.58])
    assert (verdicts[-1].hold, verdicts[-1].stop, run.should_stop()) == (True, False, False)
    waiting = verdicts[-1].reads_until_stop
    assert [each.stop for each in submit_all(run, [0.58] * waiting, first_step=3)] == [False] * (
        waiting - 1
    ) + [True]
    assert run.should_stop()


def test_wait_returns_with_every_set_of_the_step_and_their_texts_are_stored(shared_sidecar, run):
    chats = [[{"role": "assistant", "content": "key sk-" + "a" * 30}], None] * 200
    for step, ids in enumerate([range(400), np.arange(400.0)]):
        run.scores(step, set="math", case_ids=ids, scores=scores_at(0.7 - 0.6 * step))
        run.scores(step, set="agent", case_ids=ids, scores=scores_at(0.5), completions=chats)
        verdict = run.wait(step, 30)
    assert {name: (each.step, each.state) for name, each in verdict.sets.items()} == {
        "math": (1, "hold"),
        "agent": (1, "clear"),
    }
    assert (verdict.set, verdict.score) == ("math", verdict.sets["math"].score)
    assert verdict.score_interval[0] < verdict.score < verdict.score_interval[1]
    stored = shared_sidecar.sql("SELECT completion FROM samples WHERE run_id = ?", run.id)
    assert [row["completion"] for row in stored].count(
        '[{"role": "assistant", "content": "key <REDACTED>"}]'
    ) == 400


def test_an_evaluators_late_score_of_an_abandoned_attempt_stops_nothing(run, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(save({"w": np.ones(1)}))
    for step, level in enumerate([0.7, 0.7, 0.1]):
        run.checkpoint(step, tmp_path)
        submit(run, step, level)
    run.checkpoint(3, tmp_path)
    with pickle.loads(pickle.dumps(run)) as evaluator:
        good = run.rollback(tmp_path / "back")
        submit_all(run, [0.7] * (2 - good), first_step=good + 1)
        run.checkpoint(3, tmp_path)
        assert run.flush()
        evaluator.scores(3, case_ids=range(400), scores=scores_at(0.1))
        assert evaluator.flush()
        assert not evaluator.verdict.hold
        # It lives on, and its next score is of the new attempt.
        assert submit(evaluator, 3, 0.1).hold


def test_each_new_warning_is_logged_once(caplog):
    with holdlight.connect("127.0.0.1:0", run="warned") as run:
        for text in ("a third are empty", "half are empty"):
            run._sender._accept(wire.Download(warnings=[{"kind": "empty", "text": text, "since_step": 4}]))
        assert run.verdict.warnings == [holdlight.RolloutWarning("empty", "half are empty", 4)]
        run._sender._accept(wire.Download())
        assert run.verdict.warnings == []
    assert caplog.text.count("are empty") == 1
