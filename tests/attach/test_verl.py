"""verl's own configuration, training loop, checkpoint manager and rollout dump, without its GPU workers."""

from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest

from dashboards import plotted
from holdlight_sidecar.cli.main import main
from models import greedy
from sidecar_process import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("verl"), reason="verl is not installed"),
    pytest.mark.filterwarnings("ignore:.*engine is not available"),
]


@pytest.fixture
def launch(reading, models, examples, tmp_path, monkeypatch):
    """Builds verl's trainer from the documented overrides. `policy` gives each step's model."""
    import torch.distributed as dist
    import verl
    from hydra import compose, initialize_config_dir
    from verl.trainer.ppo.v1 import PPOTrainerSync, trainer_base
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "metrics.jsonl"))
    monkeypatch.setattr(trainer_base, "tq", Mock())
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)

    class Trainer(PPOTrainerSync):
        def step(self, metrics, timing_raw):
            return Mock()

        def _log_rollout_data(self, batch, timing_raw, folder):
            extra = {"uid": ["a", "b"], "acc": [True, False]}
            texts = [f"step {self.global_steps}"] * 2
            self._dump_generations(["user\n1 + 1?"] * 2, texts, ["2"] * 2, [0.5, 0], extra, folder)

        on_step_end = _compute_metrics = _start_profiling = _stop_profiling = Mock()

    def build(policy, *overrides):
        given = [
            *(examples / "verl_overrides.txt").read_text().split(),
            f"+trainer.holdlight.address='{reading.address}'",
            f"actor_rollout_ref.model.path={models}/start",
            *["trainer.default_local_dir=out", "trainer.logger=[file]", "trainer.val_before_train=false"],
        ]
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config")):
            # verl's flattened copy of its defaults, which composes on any release of Hydra.
            config = compose("_generated_ppo_trainer", [*given, *overrides])
        trainer = Trainer(config)

        def save_checkpoint(*args, **kwargs):
            contents = config.actor_rollout_ref.actor.checkpoint
            model = policy(trainer.global_steps)
            optimizer = Mock(state_dict=dict)
            FSDPCheckpointManager(model, optimizer, checkpoint_config=contents).save_checkpoint(
                *args, **kwargs
            )

        trainer.actor_rollout_wg = Mock(save_checkpoint=save_checkpoint)
        trainer.train_dataloader, trainer.use_critic = Mock(state_dict=dict), False
        trainer.steps_per_epoch = 100
        trainer._init_dump_executor()
        trainer._load_checkpoint()
        return trainer

    yield build
    dist.destroy_process_group()


def fit(trainer, steps, each_step=lambda: None):
    """As verl's task runner does."""
    trainer.total_training_steps, trainer.on_step_end = steps, each_step
    trainer.fit(None)
    trainer.logger.finish(exit_code=0)
    return trainer.checkpoint_callback.run.id


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def test_a_collapse_stops_the_loop_and_a_resume_is_an_attempt(launch, reading, models, tmp_path):
    trainer = launch(lambda step: load(models / ("start" if step < 4 else "other")))
    run = trainer.checkpoint_callback.run
    run_id = fit(trainer, 50, lambda: trainer.global_steps % 2 or run.wait(trainer.global_steps, 200))
    status = reading.status(run_id)
    assert (status.step, status.rollouts, status.reads, status.ended) == (4, 8, 3, True)
    assert (run.verdict.state, run.verdict.last_good_step) == ("hold", 2)
    assert '"holdlight/state":-1' in (tmp_path / "metrics.jsonl").read_text().replace(" ", "")
    [row] = reading.sql("FROM rollouts WHERE run_id = ? AND step = 3 AND position = 0", run_id)
    assert (row["completion"], row["reward"], row["parts"]) == ("step 3", 0.5, [("acc", 1)])

    resume = ["trainer.resume_mode=resume_path", "trainer.resume_from_path=out/global_step_2"]
    assert fit(launch(lambda _: load(models / "start"), *resume), 3) == run_id
    eventually(lambda: reading.status(run_id).verdict.step == 3)
    status = reading.status(run_id)
    assert (status.attempt, status.rollouts, status.verdict.score.value) == (2, 10, 1)
    assert fit(launch(lambda _: load(models / "start")), 4) == run_id
    assert reading.steps(run_id, "attempt_started") == [2, 3]


def test_without_hugging_face_weights_the_message_names_the_setting(launch, reading, models, caplog):
    setting = "actor_rollout_ref.actor.checkpoint.save_contents"
    trainer = launch(lambda _: load(models / "start"), f"{setting}=[model,optimizer,extra]")
    assert f"add hf_model to {setting}" in caplog.text
    run_id = fit(trainer, 2)
    eventually(lambda: reading.status(run_id).failed_reads)
    assert f"add hf_model to {setting}" in reading.status(run_id).verdict.summary


def test_a_lora_is_taken_out_of_the_wrapped_model_also_by_follow(launch, reading, models):
    from peft import PeftModel

    def adapted(_):
        return PeftModel.from_pretrained(load(models / "start"), models / "adapter")

    run_id = fit(launch(adapted), 2)
    assert (
        main(["follow", "out", "--rollouts=rollouts", "--once", "--run=verl", "--connect", reading.address])
        == 0
    )
    [followed] = reading.sql("SELECT run_id FROM runs WHERE name = 'verl'")
    assert reading.status(followed["run_id"]).rollouts == 4
    said = greedy(models / "start", ["A frozen question, number 3"], 4, models / "adapter")
    eventually(lambda: reading.status(run_id).verdict.step == 2)
    sql = "SELECT completion FROM samples WHERE run_id IN (?, ?) AND step = 2 AND case_id = 'case-3'"
    assert [row["completion"] for row in reading.sql(sql, run_id, followed["run_id"])] == said * 2


def test_an_async_save_is_announced_once_it_is_marked(launch, reading, models, tmp_path, monkeypatch):
    monkeypatch.setattr("holdlight.integrations.verl.POLL_SECONDS", 0.02)
    trainer = launch(lambda _: load(models / "start"), "actor_rollout_ref.actor.checkpoint.async_save=true")
    run = trainer.checkpoint_callback.run

    def finish_the_save_a_step_late():
        if trainer.global_steps == 3:
            assert run.flush()
            assert not reading.steps(run.id, "checkpoint_announced")
            (tmp_path / "out/latest_checkpointed_iteration.txt").write_text("2")
            assert run.wait(2, 200).score == 1

    assert reading.steps(fit(trainer, 4, finish_the_save_a_step_late), "checkpoint_announced") == [2, 4]


def test_a_save_that_the_driver_cannot_see_is_a_failed_read_that_says_so(launch, reading, models, caplog):
    trainer = launch(lambda _: load(models / "start"))
    trainer.actor_rollout_wg.save_checkpoint = Mock()
    run_id = fit(trainer, 2)
    eventually(lambda: reading.status(run_id).failed_reads)
    assert "a disk that all nodes share" in reading.status(run_id).verdict.summary
    assert "a disk that all nodes share" in caplog.text


def test_the_method_is_described_without_what_belongs_to_one_launch(launch, reading):
    def described(seed, *overrides):
        launched = [
            f"data.seed={seed}",
            f"trainer.experiment_name=s{seed}",
            f"actor_rollout_ref.rollout.seed={seed}",
        ]
        callback = launch(None, "algorithm.adv_estimator=grpo", *launched, *overrides).checkpoint_callback
        callback.close()
        return reading.status(callback.run.id).info

    first = described(1, "trainer.total_training_steps=9")
    other = described(2, "actor_rollout_ref.actor.optim.lr=0.5", "+reward.api_key=hidden")
    assert (first.group, first.planned_reads) == ("grpo", 5)
    assert dict(other.config.items() - first.config.items()) == {
        "actor_rollout_ref.actor.optim.lr": "0.5",
        "trainer.total_training_steps": "None",
    }
    assert "actor_rollout_ref.actor.ppo_max_token_len_per_gpu" in first.config


def test_each_read_is_plotted_at_its_own_step(launch, models, local_dashboards):
    loggers = ["trainer.logger=[tensorboard,trackio,wandb]", "trainer.project_name=verl"]
    trainer = launch(lambda step: load(models / ("start" if step < 4 else "other")), *loggers)
    run = trainer.checkpoint_callback.run
    fit(trainer, 4, lambda: trainer.global_steps % 2 or run.wait(trainer.global_steps, 200))
    for dashboard, curves in plotted(local_dashboards, trackio_axis="step", project="verl").items():
        assert curves["score"] == pytest.approx({0: 1, 2: 1, 4: run.verdict.score}), dashboard


def test_no_fault_of_the_callback_ends_training(launch, models, monkeypatch, caplog):
    trainer = launch(lambda _: load(models / "start"))
    for call in ("checkpoint", "rollouts", "should_stop"):
        monkeypatch.setattr(trainer.checkpoint_callback.run, call, Mock(side_effect=RuntimeError("broken")))
    fit(trainer, 4)
    assert trainer.global_steps == 5
    assert "training goes on" in caplog.text
