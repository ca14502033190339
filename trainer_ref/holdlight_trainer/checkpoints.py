"""Checkpoints on disk. Each is a Hugging Face or PEFT folder, and nothing in it is pickled."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from holdlight_trainer.errors import InputError
from holdlight_trainer.grpo import Grpo, Progress
from holdlight_trainer.policy import read_tensors
from holdlight_trainer.settings import Settings

# In a folder of their own, because engines take every *.safetensors beside the weights for more weights.
_STATE = Path("resume/state.json")
_OPTIMIZER = Path("resume/optimizer.safetensors")
_FIXED_SETTINGS = ("model", "seed", "lora_rank", "lora_alpha", "run")


class SavedState(BaseModel):
    run_id: str
    progress: Progress
    settings: dict[str, Any]


class Checkpoints:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._out = settings.out

    def folder(self, step: int) -> Path:
        return self._out / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name) for path in self._out.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def state_to_resume(self) -> SavedState | None:
        """The newest checkpoint's state, if there is one. Refuses to mix two runs in one folder."""
        steps = self.steps()
        if not steps:
            return None
        if not self._settings.resume:
            raise InputError(f"{self._out}: already has checkpoints; add --resume, or choose another --out")
        path = self.folder(steps[-1]) / _STATE
        try:
            state = SavedState.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{path}: missing or damaged; move that checkpoint away and resume") from None
        for name in _FIXED_SETTINGS:
            if state.settings.get(name) != getattr(self._settings, name):
                raise InputError(
                    f"{path}: saved with {name} = {state.settings.get(name)}, not "
                    f"{getattr(self._settings, name)}; resume with the same, or choose another --out"
                )
        return state

    def check_writable(self) -> None:
        with self._writing() as partial:
            partial.rmdir()

    def save(self, grpo: Grpo, run_id: str) -> Path:
        """The folder appears whole or not at all."""
        state = SavedState(run_id=run_id, progress=grpo.progress, settings=self._settings.model_dump())
        with self._writing() as partial:
            grpo.policy.save(partial)
            (partial / _STATE).parent.mkdir()
            (partial / _STATE).write_text(state.model_dump_json(indent=2), encoding="utf-8")
            if self._settings.save_optimizer:
                save_file(_optimizer_tensors(grpo), partial / _OPTIMIZER)
            return partial.rename(self.folder(grpo.progress.step))

    def restore(self, grpo: Grpo, state: SavedState) -> bool:
        """Returns whether the optimizer's state was there to restore."""
        folder = self.folder(state.progress.step)
        grpo.policy.load(folder)
        grpo.progress = state.progress
        if not (folder / _OPTIMIZER).exists():
            grpo.reset_optimizer()
            return False
        _restore_optimizer(grpo, read_tensors(folder / _OPTIMIZER))
        return True

    def rotate(self, last_good_step: int | None) -> None:
        for step in self.steps()[: -self._settings.keep]:
            if step != last_good_step:
                shutil.rmtree(self.folder(step))

    def abandon(self, from_step: int, rollback: int) -> None:
        """Set a fallen attempt's checkpoints aside, where a resume will not find them."""
        aside = self._out / f"abandoned-{rollback}"
        aside.mkdir(exist_ok=True)
        for step in self.steps():
            if step >= from_step:
                shutil.rmtree(aside / self.folder(step).name, ignore_errors=True)
                self.folder(step).rename(aside / self.folder(step).name)

    def scratch(self) -> Path:
        """A path with nothing at it, on the same disk as the checkpoints."""
        path = self._out / ".partial"
        shutil.rmtree(path, ignore_errors=True)
        return path

    @contextmanager
    def _writing(self) -> Iterator[Path]:
        try:
            partial = self.scratch()
            partial.mkdir(parents=True)
            yield partial
        except (OSError, SafetensorError) as error:
            raise InputError(f"{self._out}: cannot be written ({error}); make room or change --out") from None


def _optimizer_tensors(grpo: Grpo) -> dict[str, Tensor]:
    return {
        f"{name}/{key}": value
        for name, weight in grpo.policy.trainable.items()
        for key, value in grpo.optimizer.state.get(weight, {}).items()
    }


def _restore_optimizer(grpo: Grpo, tensors: dict[str, Tensor]) -> None:
    places = {name: place for place, name in enumerate(grpo.policy.trainable)}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for label, value in tensors.items():
        name, _, key = label.rpartition("/")
        state[places[name]][key] = value
    grpo.optimizer.load_state_dict(grpo.optimizer.state_dict() | {"state": state})
