"""The training loop, and all that it says to Holdlight."""

import math
import sys
from contextlib import closing

from torch import Tensor
from transformers.utils.logging import disable_progress_bar

import holdlight
from holdlight_trainer.checkpoints import Checkpoints
from holdlight_trainer.errors import InputError
from holdlight_trainer.events import Log
from holdlight_trainer.grpo import Grpo, Rollouts
from holdlight_trainer.settings import NOT_THE_METHOD, Settings


def train(settings: Settings, log: Log) -> None:
    if not sys.stderr.isatty():
        disable_progress_bar()
    checkpoints = Checkpoints(settings)
    saved = checkpoints.state_to_resume()
    grpo = Grpo(settings)
    checkpoints.check_writable()
    if saved:
        exact = checkpoints.restore(grpo, saved)
        log("resumed", step=grpo.progress.step, optimizer="restored" if exact else "reset")
    try:
        run = holdlight.connect(
            settings.sidecar,
            run=settings.run,
            seed=settings.seed,
            model=settings.model,
            config=settings.model_dump(exclude=NOT_THE_METHOD),
            reads=math.ceil(settings.steps / settings.save_every) or None,
            resume=saved.run_id if saved else None,
            resume_step=saved.progress.step if saved else None,
        )
    except ValueError as error:
        raise InputError(f"--sidecar or --run: {error}") from None
    with closing(run), closing(grpo.rewards):
        Loop(grpo, run, checkpoints, log).train()


class Loop:
    def __init__(self, grpo: Grpo, run: holdlight.Run, checkpoints: Checkpoints, log: Log) -> None:
        self.grpo, self.run, self.checkpoints, self.log = grpo, run, checkpoints, log
        self.settings, self.progress = grpo.settings, grpo.progress
        self._shown_verdict: object = None

    def train(self) -> None:
        settings, progress, policy = self.settings, self.progress, self.grpo.policy
        dtype = "bfloat16" if policy.bfloat16 else "float32"
        self.log("start", run_id=self.run.id, steps=settings.steps, device=str(policy.device), dtype=dtype)
        while progress.step < settings.steps:
            self.report(*self.grpo.step())
            if progress.step % settings.save_every == 0 or progress.step == settings.steps:
                self.checkpoint()
            advised = self.run.should_stop()
            self.show_verdict()
            if not advised or settings.on_hold == "continue":
                continue
            if settings.on_hold == "stop":
                return self.stop("hold")
            if progress.rollbacks >= settings.max_rollbacks:
                return self.stop(f"hold after {progress.rollbacks} rollbacks")
            self.roll_back()
        self.log("done", step=progress.step, folder=str(self.checkpoints.folder(progress.step)))
        return None

    def report(self, rollouts: Rollouts, figures: dict[str, float]) -> None:
        step, scores = self.progress.step, rollouts.scores
        self.run.rollouts(
            step,
            prompts=rollouts.prompts,
            completions=rollouts.texts,
            rewards=_with_gaps(scores.total),
            parts={name: _with_gaps(values) for name, values in scores.parts.items()},
        )
        self.log(
            "step",
            step=step,
            reward=_mean(scores.total),
            parts={name: _mean(values) for name, values in scores.parts.items()},
            length=sum(map(len, rollouts.tokens)) / len(rollouts.tokens),
            truncated=_mean(rollouts.truncated),
            unscored=_mean(scores.total.isnan()),
            **figures,
        )

    def checkpoint(self) -> None:
        step = self.progress.step
        folder = self.checkpoints.save(self.grpo, self.run.id)
        self.run.checkpoint(step, folder)
        self.log("checkpoint", step=step, folder=str(folder))
        is_last = step == self.settings.steps
        if self.settings.wait_for_verdicts or (is_last and not self.run.verdict.stale):
            if self.run.wait(step, timeout=self.settings.verdict_timeout) is None:
                self.log("no_verdict", step=step, reason=f"none in {self.settings.verdict_timeout:g} s")
        elif is_last:
            self.log("no_verdict", step=step, reason="no sidecar answers")
        self.checkpoints.rotate(self.run.verdict.last_good_step)

    def show_verdict(self) -> None:
        verdict = self.run.verdict
        names = ("step", "state", "score", "last_good_step", "headline", "summary")
        fields = {name: getattr(verdict, name) for name in names}
        if verdict.step is not None and fields != self._shown_verdict:
            self._shown_verdict = fields
            self.log("verdict", **fields)

    def stop(self, reason: str) -> None:
        self.save_if_unsaved()  # A hold is advice: whoever overrules it can resume from here.
        verdict = self.run.verdict
        good, where = verdict.last_good_step, verdict.last_good_path
        if good == 0:
            where = self.settings.model
        elif good in self.checkpoints.steps():
            where = str(self.checkpoints.folder(good))
        self.log("stopped", step=self.progress.step, reason=reason, last_good_step=good, last_good=where)

    def roll_back(self) -> None:
        fallen, fetched = self.progress.step, self.checkpoints.scratch()
        try:
            step = self.run.rollback(fetched)
        except holdlight.FetchError as error:
            self.save_if_unsaved()
            raise InputError(f"cannot roll back from step {fallen}: {error}") from None
        self.grpo.policy.load(fetched if step else None)
        self.progress.step = step
        self.progress.rollbacks += 1
        # Adam's moments point the way that the run fell.
        self.grpo.reset_optimizer()
        self.checkpoints.abandon(step, self.progress.rollbacks)
        self.checkpoints.save(self.grpo, self.run.id)
        self.log("rollback", step=step, from_step=fallen, rollbacks=self.progress.rollbacks)

    def save_if_unsaved(self) -> None:
        if self.progress.step not in self.checkpoints.steps():
            self.checkpoints.save(self.grpo, self.run.id)


def _with_gaps(values: Tensor) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _mean(values: Tensor) -> float | None:
    return _with_gaps(values.double().nanmean()[None])[0]
