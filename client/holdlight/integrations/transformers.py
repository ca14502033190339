"""A callback for the transformers `Trainer` and TRL's trainers."""

import copy
import logging
import math
import re
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

import holdlight
from holdlight.integrations.dashboards import UnplottedReads, latest_figures
from holdlight.integrations.layouts import recognise
from holdlight.integrations.reporting import announce, method_config, note_run, resuming

START_FOLDER = "holdlight-start"
# Settings for logging, saving, evaluating and launching, in which the seeds of one method may differ.
_NOT_THE_METHOD = re.compile(
    r"^(_|log|save_|eval_|do_|hub_|push_|report_|trackio_|dataloader_|ddp_|vllm_server_|project$|disable_tqdm"
    r"|enable_jit_|num_completions_to_print|per_device_eval_|vllm_group_port)"
)

log = logging.getLogger("holdlight")


class HoldlightCallback(TrainerCallback):  # type: ignore[misc]
    """The callback that reports a trainer's rollouts and checkpoints, and brings verdicts to its dashboards.

    Add it with `trainer.add_callback(HoldlightCallback(trainer, run="name"))`. `wait` is how many seconds
    training may pause for each checkpoint's verdict. Other keywords go to `connect`.
    """

    run: holdlight.Run
    """There once training has begun."""

    def __init__(
        self,
        trainer: Any,
        address: str | None = None,
        *,
        run: str,
        stop_on_hold: bool = False,
        wait: float = 0,
        **options: Any,
    ) -> None:
        self._trainer, self._address, self._stop_on_hold, self._wait = trainer, address, stop_on_hold, wait
        model = getattr(trainer.model, "name_or_path", None) or None
        self._options = {"run": run, "seed": trainer.args.seed, "model": model} | options
        self._saved_step: int | None = None
        # No callback is shown the rewards, the reporters see each log before an added callback does, and
        # a save on preemption fires no `on_save`.
        self._log, trainer.log = trainer.log, self._log_with_verdict
        self._save, trainer._save_checkpoint = trainer._save_checkpoint, self._save_and_announce
        if hasattr(trainer, "_calculate_rewards"):
            self._rewards, trainer._calculate_rewards = trainer._calculate_rewards, self._record_rewards

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, options = self._trainer, self._options.copy()
        options["config"] = method_config(
            _settings(trainer), without=_NOT_THE_METHOD, given=options.get("config")
        )
        options = {"group": _method(trainer), "reads": _planned_saves(args, state)} | options
        if state.global_step:
            options |= resuming(_folder(args, state), state.global_step)
        elif "start" not in options and _adapter_is_trained(trainer):
            options["start"] = Path(args.output_dir, START_FOLDER)
            trainer.save_model(str(options["start"]), _internal_call=True)
        self.run = holdlight.connect(self._address, **options)
        self._unplotted = UnplottedReads(self.run)
        if args.save_strategy == "no" and state.is_world_process_zero:
            log.warning(
                'holdlight: only saved checkpoints are read: set save_strategy="steps" and save_steps'
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._heed(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._wait:
            deadline = time.monotonic() + self._wait
            while not (self.run.wait(state.global_step, 0.1) or self.run.verdict.stale):
                if time.monotonic() > deadline:
                    break
            self._heed(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The model that the trainer ends with is the one to enter in a sweep. `best_global_step` is not
        # its step where the best evaluation fell between two saves.
        if args.load_best_model_at_end and (chosen := state.best_model_checkpoint):
            step = int(Path(chosen).name.rpartition("-")[2])
            if step != self._saved_step:
                self.run.checkpoint(step, chosen, winner=True)
        self.run.close()

    def _heed(self, control: Any) -> None:
        if self.run.should_stop() and self._stop_on_hold:
            control.should_training_stop = True

    def _save_and_announce(self, *given: Any, **named: Any) -> None:
        self._save(*given, **named)
        if not hasattr(self, "run"):
            return
        args, state = self._trainer.args, self._trainer.state
        folder, self._saved_step = _folder(args, state), state.global_step
        if args.should_save:
            note_run(self.run, folder)
        if state.is_world_process_zero and (saved := recognise(folder)) and not saved.weights:
            announce(self.run, saved, folder)
        else:
            self.run.checkpoint(state.global_step, folder)

    def _log_with_verdict(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The closing summary too, or the hold that stopped a run would reach no reporter.
        if hasattr(self, "run") and logs.keys() & {"loss", "train_loss"}:
            self._plot_reads()
            logs.update(latest_figures(self.run.verdict))
        self._log(logs, *args, **kwargs)

    def _plot_reads(self) -> None:
        """Each reporter plots a log at `global_step`, so it is shown a state of the step that was read."""
        trainer = self._trainer
        reporters = list(filter(_is_reporter, trainer.callback_handler.callbacks))
        while read := self._unplotted.take():
            state = copy.copy(trainer.state)
            state.global_step, figures = read
            for reporter in reporters:
                reporter.on_log(
                    trainer.args, state, trainer.control, model=trainer.model, logs=figures.copy()
                )

    def _record_rewards(self, inputs: Any, prompts: Any, completions: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.model.training and not hasattr(self, "run"):
            raise RuntimeError("a HoldlightCallback was made but not added: pass it to trainer.add_callback")
        gathered = self._rewards(inputs, prompts, completions, *args, **kwargs)
        # Evaluation is not training: its prompts may well be frozen cases.
        if trainer.model.training:
            own = gathered.detach().cpu().split(len(prompts))[trainer.accelerator.process_index]
            rewards = (own * trainer.reward_weights.cpu()).nansum(dim=1)
            names = list(trainer.reward_func_names)
            self.run.rollouts(
                trainer.state.global_step + 1,
                prompts=prompts,
                completions=completions,
                rewards=rewards.masked_fill(own.isnan().all(dim=1), float("nan")),
                parts={
                    name if names.count(name) == 1 else f"{name}_{column}": own[:, column]
                    for column, name in enumerate(names)
                },
            )
        return gathered


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _is_reporter(callback: Any) -> bool:
    return any(each.__module__.startswith("transformers.integrations") for each in type(callback).__mro__)


def _method(trainer: Any) -> str:
    """A name such as "rloo", or "grpo-dapo" for a `GRPOTrainer` with that loss."""
    name = type(trainer).__name__.removesuffix("Trainer").lower() or "trainer"
    loss = getattr(trainer.args, "loss_type", None)
    return f"{name}-{loss}" if isinstance(loss, str) and loss != name else name


def _settings(trainer: Any) -> dict[str, Any]:
    beside = {
        "world_size": trainer.args.world_size,
        "rewards": getattr(trainer, "reward_func_names", None),
        "adapter": getattr(trainer.model, "peft_config", {}).get("default"),
    }
    return {**trainer.args.to_dict(), **{name: value for name, value in beside.items() if value is not None}}


def _planned_saves(args: Any, state: Any) -> int | None:
    if args.save_strategy == "steps" and state.save_steps:
        return math.ceil(state.max_steps / state.save_steps) or None
    return state.num_train_epochs or None if args.save_strategy == "epoch" else None


def _adapter_is_trained(trainer: Any) -> bool:
    """Whether a LoRA changes the base model before the first step, as one from SFT does. A new one is zero.

    Every rank must call it, since each may hold only a shard.
    """
    if not getattr(trainer.model, "peft_config", None):
        return False
    trained = torch.zeros(1, device=trainer.accelerator.device)
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            shard = weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)
            trained += bool(shard.any())
    return bool(trainer.accelerator.reduce(trained))
