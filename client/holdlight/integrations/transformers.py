"""A callback for the transformers `Trainer` and TRL's trainers."""

import logging
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

import holdlight
from holdlight.integrations.layouts import recognise
from holdlight.integrations.reporting import announce, figures, note_run, resuming

log = logging.getLogger("holdlight")


class HoldlightCallback(TrainerCallback):  # type: ignore[misc]
    """`trainer.add_callback(HoldlightCallback(trainer, run="name"))`. Other keywords go to `connect`.

    `wait` is how many seconds training may pause for each checkpoint's verdict.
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
        self._holding = False
        # No callback is shown the rewards, and the reporters see each log before an added callback does.
        self._log, trainer.log = trainer.log, self._log_with_verdict
        if hasattr(trainer, "_calculate_rewards"):
            self._rewards, trainer._calculate_rewards = trainer._calculate_rewards, self._record_rewards

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        resumed = resuming(_folder(args, state), state.global_step) if state.global_step else {}
        self.run, self._holding = holdlight.connect(self._address, **self._options | resumed), False
        if args.save_strategy == "no" and state.is_world_process_zero:
            log.warning(
                'holdlight: only saved checkpoints are read: set save_strategy="steps" and save_steps'
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._heed(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = _folder(args, state)
        if state.is_world_process_zero and (saved := recognise(folder)) and not saved.weights:
            announce(self.run, saved, folder)
        else:
            self.run.checkpoint(state.global_step, folder)
        if args.should_save:
            note_run(self.run, folder)
        if self._wait:
            deadline = time.monotonic() + self._wait
            while not (self.run.wait(state.global_step, 0.1) or self.run.verdict.stale):
                if time.monotonic() > deadline:
                    break
            self._heed(state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The model that the trainer ends with is the one to enter in a sweep.
        chosen = args.load_best_model_at_end and state.best_model_checkpoint
        if chosen and state.best_global_step != state.global_step:
            self.run.checkpoint(state.best_global_step, chosen, winner=True)
        self.run.close()

    def _heed(self, state: Any, control: Any) -> None:
        was_holding, self._holding = self._holding, self.run.should_stop()
        if self._holding and not was_holding and state.is_world_process_zero:
            log.warning("holdlight: %s", self.run.verdict)
        if self._holding and self._stop_on_hold:
            control.should_training_stop = True

    def _log_with_verdict(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The closing summary too, or the hold that stopped a run would reach no reporter.
        if hasattr(self, "run") and logs.keys() & {"loss", "train_loss"}:
            logs.update(figures(self.run.verdict))
        self._log(logs, *args, **kwargs)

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
