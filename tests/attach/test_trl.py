"""TRL's GRPOTrainer really training against a sidecar."""

import runpy
import signal
import sys

import pytest

from dashboards import plotted
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.source import open_source

pytestmark = pytest.mark.slow


@pytest.fixture
def example(examples, models, tmp_path, monkeypatch):
    def run(*flags):
        given = f"--model {models}/start --out {tmp_path}/out".split()
        monkeypatch.setattr(sys, "argv", ["trl_grpo.py", *given, *map(str, flags)])
        runpy.run_path(str(examples / "trl_grpo.py"), run_name="__main__")

    return run


def test_the_example_trains_in_full_against_a_sidecar_of_its_own(example, tmp_path, monkeypatch):
    monkeypatch.delenv("HOLDLIGHT_ADDRESS")
    example("--steps", 8, "--learning-rate", 1e-2)
    assert [folder.name for folder in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-8"]
    with open_source(tmp_path / "out/holdlight") as log:
        [run] = log.status().runs
    assert (run.rollouts, run.reads, run.failed_reads, run.ended) == (8 * 24, 3, 0, True)
    assert (run.verdict.step, run.verdict.identical_weights, run.verdict.leaked_cases) == (8, False, 0)


def test_the_example_trains_a_lora_and_a_resume_is_an_attempt(example, reading):
    flags = ["--address", reading.address, "--seed", 78, "--lora", "--learning-rate", 1e-7]
    example(*flags, "--steps", 8)
    example(*flags, "--steps", 12, "--resume")
    [run] = reading.sql("SELECT run_id FROM runs WHERE seed = 78")
    status = reading.status(run["run_id"])
    assert (status.attempt, status.rollouts, status.reads, status.failed_reads) == (2, 12 * 24, 4, 0)
    assert (status.verdict.step, status.verdict.identical_weights) == (12, False)


def length(completions, **_):
    return [len(text) / 10 for text in completions[:-1]] + [None]


async def first_only(completions, **_):
    return [1.0] + [None] * (len(completions) - 1)


def grpo(models, out, callbacks=None, **options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 0.1,
        "reward_weights": [1, 2],
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOTrainer(
        str(models / "start"),
        [length, first_only],
        GRPOConfig(output_dir=out, **settings | options),
        train_dataset=Dataset.from_dict({"prompt": [f"Training question {n}" for n in range(8)]}),
        eval_dataset=Dataset.from_dict({"prompt": ["A frozen question, number 1"]}),
        callbacks=callbacks,
    )


def attach(trainer, address, **options):
    from holdlight.integrations.transformers import HoldlightCallback

    callback = HoldlightCallback(trainer, address, run="trl", **options)
    trainer.add_callback(callback)
    return callback


@pytest.mark.parametrize(("stop_on_hold", "last_step"), [(True, 2), (False, 4)])
def test_rewards_arrive_and_a_hold_reaches_the_reporters_and_stops_only_when_asked_to(
    reading, models, tmp_path, stop_on_hold, last_step
):
    from transformers import TrainerCallback

    reported = []

    class Reporter(TrainerCallback):
        """Ahead of ours in the list, where W&B's and TensorBoard's callbacks are."""

        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    trainer = grpo(models, tmp_path, [Reporter], eval_strategy="steps", eval_steps=2)
    callback = attach(trainer, reading.address, stop_on_hold=stop_on_hold, wait=200)
    trainer.train()
    assert trainer.state.global_step == last_step
    assert (reported[-1]["holdlight/state"], reported[-1]["holdlight/read_step"]) == (-1, last_step)
    assert reported[-1]["holdlight/score"] < 0.5 < reported[-1]["holdlight/reference"]
    assert all("holdlight/state" in logs for logs in reported if "loss" in logs)

    status = reading.status(callback.run.id)
    assert (status.rollouts, status.verdict.leaked_cases) == (4 * last_step, 0)
    rows = reading.sql("FROM rollouts WHERE run_id = ? AND step = 1 ORDER BY position", callback.run.id)
    assert [dict(row["parts"])["first_only"] for row in rows] == [1, None, None, None]
    expected = [len(row["completion"]) / 10 + 2 * (row["position"] == 0) for row in rows[:-1]]
    assert [row["reward"] for row in rows] == pytest.approx([*expected, None])


def test_with_no_sidecar_training_waits_for_nothing(models, tmp_path):
    trainer = grpo(models, tmp_path)
    attach(trainer, "127.0.0.1:0", stop_on_hold=True, wait=10_000)
    trainer.train()
    assert trainer.state.global_step == 4


def plain_trainer(models, out, adapt=lambda model: model, **options):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    defaults = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": "none"}
    settings = TrainingArguments(out, **defaults | options)
    data = [{"input_ids": [7, 8, 9], "labels": [7, 8, 9]}]
    model = adapt(AutoModelForCausalLM.from_pretrained(models / "start"))
    return Trainer(model, settings, train_dataset=data, eval_dataset=data)


def test_the_trainers_own_best_checkpoint_is_nominated(shared_sidecar, models, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = plain_trainer(models, tmp_path, eval_strategy="steps", eval_steps=1, **best)
    callback = attach(trainer, shared_sidecar.address)
    trainer.train()
    sql = "SELECT step FROM events WHERE run_id = ? AND (detail ->> 'winner') = 'true'"
    assert shared_sidecar.sql(sql, callback.run.id) == [{"step": 1}]


def test_a_best_evaluation_between_saves_nominates_a_step_that_was_saved(shared_sidecar, models, tmp_path):
    from transformers import TrainerCallback

    class BestAtSteps2And3(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_loss"] = -min(state.global_step, 3)

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step % 2 == 0

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    trainer = plain_trainer(models, tmp_path, max_steps=4, eval_strategy="steps", eval_steps=1, **best)
    trainer.add_callback(BestAtSteps2And3)
    callback = attach(trainer, shared_sidecar.address)
    trainer.train()
    assert trainer.state.best_global_step == 3
    assert shared_sidecar.steps(callback.run.id, "checkpoint_announced") == [2, 4, 2]


def test_a_save_on_preemption_is_announced_and_its_resume_is_the_same_run(shared_sidecar, models, tmp_path):
    from transformers import TrainerCallback

    class Preempt(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                signal.getsignal(signal.SIGTERM).__self__.is_checkpoint_requested = True

    options = {"max_steps": 5, "save_steps": 5, "enable_jit_checkpoint": True}
    trainer = plain_trainer(models, tmp_path, **options)
    trainer.add_callback(Preempt)
    preempted = attach(trainer, shared_sidecar.address)
    trainer.train()
    trainer = plain_trainer(models, tmp_path, **options)
    resumed = attach(trainer, shared_sidecar.address)
    trainer.train(resume_from_checkpoint=True)
    assert resumed.run.id == preempted.run.id
    assert shared_sidecar.steps(resumed.run.id, "checkpoint_announced") == [3, 5]


@pytest.mark.parametrize("trained", [True, False])
def test_an_earlier_adapter_is_the_start_and_a_new_one_is_not(reading, models, tmp_path, trained):
    from peft import LoraConfig, PeftModel, get_peft_model

    def adapt(model):
        if trained:
            return PeftModel.from_pretrained(model, models / "adapter", is_trainable=True)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"]))

    trainer = plain_trainer(models, tmp_path, adapt, max_steps=1, learning_rate=1e-9)
    callback = attach(trainer, reading.address, wait=200)
    trainer.train()
    assert reading.steps(callback.run.id, "checkpoint_announced") == ([0, 1] if trained else [1])
    # The bare model scores 1, and the earlier adapter far less, which is no fall of this run.
    verdict = callback.run.verdict
    assert (verdict.step, verdict.hold, verdict.reference < 0.5) == (1, False, trained)


def test_seeds_share_a_config_that_has_no_secret_and_methods_do_not(shared_sidecar, models, tmp_path):
    def described(name, **options):
        trainer = grpo(
            models, tmp_path / name, max_steps=1, run_name=name, hub_token=f"{name} secret", **options
        )
        callback = attach(trainer, shared_sidecar.address, config={"data": "sums"})
        trainer.train()
        return shared_sidecar.status(callback.run.id).info

    first, second = described("a", seed=1), described("b", seed=2, save_steps=1, logging_steps=5)
    other = described("c", learning_rate=0.2, loss_type="grpo")
    assert dict(first.config) == dict(second.config)
    assert dict(first.config.items() - other.config.items()) == {"learning_rate": "0.1", "loss_type": "dapo"}
    assert (first.group, other.group, first.planned_reads) == ("grpo-dapo", "grpo", 1)
    assert (first.config["data"], first.config["rewards"]) == ("sums", "[length, first_only]")
    assert "secret" not in str(first)


def test_each_read_is_plotted_at_its_own_step(reading, models, tmp_path, local_dashboards):
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 3, "trackio_space_id": None}
    trainer = plain_trainer(models, tmp_path, report_to=["tensorboard", "trackio", "wandb"], **options)
    callback = attach(trainer, reading.address, wait=200)
    trainer.train()
    verdicts = reading.sql("FROM verdicts WHERE run_id = ? ORDER BY seq", callback.run.id)
    for dashboard, curves in plotted(local_dashboards, trackio_axis="train/global_step").items():
        assert curves["score"] == pytest.approx({each["step"]: each["score"] for each in verdicts}), dashboard
        assert list(curves["score_low"]) == list(curves["score_high"]) == [0, 2, 4]


def test_a_plain_trainer_that_saves_shards_only_is_told_the_setting(reading, models, tmp_path):
    trainer = plain_trainer(models, tmp_path)
    save = trainer.save_model

    def save_as_fsdp_does_at_step_2(folder, **options):
        save(folder, **options)
        (tmp_path / "checkpoint-2/model.safetensors").unlink(missing_ok=True)

    trainer.save_model = save_as_fsdp_does_at_step_2
    callback = attach(trainer, reading.address, wait=200)
    trainer.train()
    assert (reading.status(callback.run.id).reads, callback.run.verdict.reason) == (2, "bad_checkpoint")
    assert "FULL_STATE_DICT" in callback.run.verdict.summary


@pytest.mark.parametrize(("eval_strategy", "rollouts"), [("no", 16), ("steps", 0)])
def test_follow_takes_trls_own_files_but_no_evaluation_batch(
    reading, models, tmp_path, eval_strategy, rollouts
):
    grpo(models, tmp_path, log_completions=True, eval_strategy=eval_strategy, eval_steps=2).train()
    assert main(["follow", str(tmp_path), "--once", "--connect", reading.address]) == 0
    [run] = reading.sql("SELECT run_id FROM runs WHERE name = ?", tmp_path.name)
    status = reading.status(run["run_id"])
    assert (status.reads, status.rollouts, status.attempt, status.verdict.leaked_cases) == (3, rollouts, 1, 0)
    rows = reading.sql("FROM rollouts WHERE run_id = ? AND position = 0", run["run_id"])
    assert all(dict(row["parts"]).keys() == {"length", "first_only"} for row in rows)
