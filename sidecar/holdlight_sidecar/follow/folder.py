"""What a trainer's folder holds now."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from holdlight.integrations import layouts, rollout_files
from holdlight.integrations.layouts import Saved
from holdlight_sidecar.follow import trl_tables
from holdlight_sidecar.follow.notes import Item, Kind

# The folder itself, then where prime-rl keeps its steps.
_CHECKPOINT_PLACES = (".", "broadcasts", "run_default/broadcasts")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Found:
    """A rollout file or a checkpoint that a scan has found, with the files that hold its content."""

    item: Item
    files: Sequence[Path]
    saved: Saved | None = None
    history: trl_tables.History | None = None
    """For one of TRL's tables, what explains its columns."""

    def digest(self, size: int) -> str:
        """Of samples from the first `size` bytes of each file: enough to tell a new save from a `touch`."""
        hashed = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                length = min(size, os.fstat(file.fileno()).st_size)
                hashed.update(str(length).encode())
                for offset in range(0, length, max(length // _SAMPLES, _SAMPLE_BYTES)):
                    hashed.update(os.pread(file.fileno(), min(_SAMPLE_BYTES, length - offset), offset))
        return hashed.hexdigest()[:32]

    def batches(self, start: int) -> Iterator[rollout_files.Batch]:
        if self.history:
            return trl_tables.read_batches(self.files[0], self.history)
        return rollout_files.read_batches(self.files[0], start)


@dataclass(frozen=True)
class TrainerFolder:
    """The folder of a trainer's checkpoints, and that of its rollout files if it is another."""

    path: Path
    rollouts: Path | None = None

    def scan(self) -> list[Found]:
        """In order of step, a step's rollouts before its checkpoint."""
        checkpoints = self._checkpoints()
        found = [*checkpoints, *self._rollouts(checkpoints)]
        return sorted(found, key=lambda each: (each.item.step, bool(each.saved), each.item.modified_ns))

    def _checkpoints(self) -> list[Found]:
        for place in _CHECKPOINT_PLACES:
            if found := list(filter(None, map(checkpoint_in, _children(self.path / place)))):
                return found
        return []

    def _rollouts(self, checkpoints: Sequence[Found]) -> Iterator[Found]:
        # NeMo-RL numbers a folder for each launch.
        places = [self.rollouts, *self.rollouts.glob("exp_*")] if self.rollouts else []
        for place in places or (self.path, self.path / "rollouts"):
            for file in _children(place):
                if (step := rollout_files.step_of(file)) is not None:
                    yield from _found("rollouts", file, step, [file])
        saved = [each.saved for each in checkpoints if each.saved]
        for step, file, history in trl_tables.training_tables(self.path, saved):
            yield from (replace(each, history=history) for each in _found("rollouts", file, step, [file]))


def checkpoint_in(folder: Path) -> Found | None:
    with suppress(OSError):
        if folder.is_dir() and (saved := layouts.recognise(folder)):
            return next(_found("checkpoint", folder, saved.step, saved.weights, saved), None)
    return None


def _found(
    kind: Kind, path: Path, step: int, files: Sequence[Path], saved: Saved | None = None
) -> Iterator[Found]:
    """Nothing, if it has just been rotated away."""
    try:
        stats = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    except OSError:
        return
    stamp = hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:16]
    size, modified_ns = sum(size for size, _ in stats), max((time for _, time in stats), default=0)
    yield Found(Item(kind, str(path), step, stamp, size, modified_ns), files, saved)


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
