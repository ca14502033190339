"""TRL's GRPOTrainer really training against a sidecar."""

import signal

import pytest

from models import write_frozen
from sidecar_process import Sidecar, eventually

pytestmark = pytest.mark.slow

PROMPTS = [f"Training question {n}" for n in range(8)]
FROZEN = [f"A frozen question, number {n}" for n in range(20)]


def length(completions, **_):
    return [len(text) / 10 for text in completions]


async def first_only(completions, **_):
    return [1.0] + [None] * (len(completions) - 1)


@pytest.fixture(scope="module")
def reading(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    frozen = write_frozen(folder / "frozen.jsonl", FROZEN, ["1"] * len(FROZEN))
    flags = f"--model {models}/start --frozen {frozen} --max-tokens 4 --engine transformers"
    running = Sidecar(folder, *flags.split()).start()
    yield running
    running.stop(signal.SIGKILL)


def grpo(models, out, steps, lora=False, **options):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=out,
        max_steps=steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        learning_rate=1e-2,
        reward_weights=[1, 2],
        logging_steps=1,
        save_steps=2,
        save_total_limit=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return GRPOTrainer(
        str(models / "start"),
        [length, first_only],
        config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        eval_dataset=Dataset.from_dict({"prompt": FROZEN[:1]}),
        peft_config=LoraConfig(r=2, target_modules=["q_proj"]) if lora else None,
    )


def attach(trainer, address, **options):
    from holdlight.integrations.transformers import HoldlightCallback

    callback = HoldlightCallback(trainer, address, run="trl", **options)
    trainer.add_callback(callback)
    return callback


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_rollouts_and_rotated_checkpoints_arrive_and_a_resume_is_an_attempt(reading, models, tmp_path, lora):
    for steps, resume in [(4, False), (6, True)]:
        trainer = grpo(models, tmp_path, steps, lora, eval_strategy="steps", eval_steps=4)
        callback = attach(trainer, reading.address)
        trainer.train(resume_from_checkpoint=resume)
    run_id = callback.run.id
    eventually(lambda: reading.status(run_id).verdict.step == 6, 200)
    status = reading.status(run_id)
    assert (status.attempt, status.rollouts, status.failed_reads, status.verdict.leaked_cases) == (
        2,
        24,
        0,
        0,
    )
    assert status.verdict.HasField("score")
    rows = reading.sql("FROM rollouts WHERE run_id = ? AND step = 6 ORDER BY position", run_id)
    assert [dict(row["parts"])["first_only"] for row in rows] == [1, None, None, None]
    expected = [len(row["completion"]) / 10 + 2 * (row["position"] == 0) for row in rows]
    assert [row["reward"] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize(("stop_on_hold", "last_step"), [(True, 3), (False, 4)])
def test_a_hold_is_logged_and_stops_only_when_asked_to(
    shared_sidecar, models, tmp_path, stop_on_hold, last_step
):
    from transformers import TrainerCallback

    class Collapse(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            step = state.global_step
            callback.run.scores(step, case_ids=range(100), scores=[step < 2] * 100)
            callback.run.wait(step, 60)

    trainer = grpo(models, tmp_path, 4)
    callback = attach(trainer, shared_sidecar.address, stop_on_hold=stop_on_hold)
    trainer.add_callback(Collapse())
    trainer.train()
    assert trainer.state.global_step == last_step
    logged = [(each["holdlight/state"], each["holdlight/score"]) for each in trainer.state.log_history[:3]]
    assert logged == [(0, 1), (1, 1), (-1, 0)]
