"""A callback for the transformers `Trainer` and TRL's trainers."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

import holdlight

RUN_ID_FILE = "holdlight_run_id"
_STATE_NUMBERS = {"clear": 1, "unresolved": 0, "hold": -1}

log = logging.getLogger("holdlight")


class HoldlightCallback(TrainerCallback):  # type: ignore[misc]
    """`trainer.add_callback(HoldlightCallback(trainer, run="name"))`. Other keywords go to `connect`."""

    run: holdlight.Run
    """There once training has begun."""

    def __init__(
        self,
        trainer: Any,
        address: str | None = None,
        *,
        run: str,
        stop_on_hold: bool = False,
        **options: Any,
    ) -> None:
        self._trainer, self._address, self._stop_on_hold = trainer, address, stop_on_hold
        model = getattr(trainer.model, "name_or_path", None) or None
        self._options = {"run": run, "seed": trainer.args.seed, "model": model} | options
        self._holding = False
        # No callback is shown the rewards, and the reporters see each log before an added callback does.
        self._log, trainer.log = trainer.log, self._log_with_verdict
        if hasattr(trainer, "_calculate_rewards"):
            self._rewards, trainer._calculate_rewards = trainer._calculate_rewards, self._record_rewards

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        resuming: dict[str, Any] = {}
        if state.global_step:
            try:
                run_id = (_folder(args, state) / RUN_ID_FILE).read_text()
                resuming = {"resume": run_id, "resume_step": state.global_step}
            except OSError:
                log.warning("holdlight: %s names no run, so this is a new one", _folder(args, state))
        self.run = holdlight.connect(self._address, **self._options | resuming)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        was_holding, self._holding = self._holding, self.run.should_stop()
        if self._holding and not was_holding and state.is_world_process_zero:
            log.warning("holdlight: %s", self.run.verdict)
        if self._holding and self._stop_on_hold:
            control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.run.checkpoint(state.global_step, _folder(args, state))
        if args.should_save:
            with suppress(OSError):
                (_folder(args, state) / RUN_ID_FILE).write_text(self.run.id)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.run.close()

    def _log_with_verdict(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if hasattr(self, "run") and "loss" in logs:
            verdict = self.run.verdict
            figures = {
                "state": _STATE_NUMBERS[verdict.state],
                "read_step": verdict.step,
                "score": verdict.score,
                "reference": verdict.reference,
            }
            logs.update({f"holdlight/{name}": value for name, value in figures.items() if value is not None})
        self._log(logs, *args, **kwargs)

    def _record_rewards(self, inputs: Any, prompts: Any, completions: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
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
