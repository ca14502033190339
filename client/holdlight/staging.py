"""Securing a checkpoint during the call, so that the trainer may delete it straight afterwards."""

import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from holdlight.v1 import trainer_pb2 as wire

STAGING_FOLDER = ".holdlight-staged"
CONFIG_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
DESCRIPTION_FILES = (*CONFIG_FILES, *TOKENIZER_FILES)
OVERWRITTEN = "was overwritten after it was announced; save each checkpoint to a folder of its own"
NO_WEIGHTS = "it has no safetensors weights; save with save_pretrained, as pickles are never loaded"


def is_url(path: str) -> bool:
    return bool(re.match("[A-Za-z][A-Za-z0-9+.:-]*://", path))


def weight_names(names: Iterable[str]) -> list[str]:
    """A folder's weights, without the optimizer state that may lie beside them."""
    found = sorted(name for name in names if name.endswith(".safetensors"))
    return [name for name in found if name.startswith(("model", "adapter_model"))] or found


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_names(file.name for file in folder.glob("*"))]


def superseded(winners: Sequence[bool]) -> list[int]:
    """The places in a backlog that can be given up: all but the last winner and the last other.

    A winner may be an earlier policy, which says nothing of where the run has got to.
    """
    kept = {wins: place for place, wins in enumerate(winners)}.values()
    return [place for place in range(len(winners)) if place not in kept]


def identify(file: Path) -> wire.FileIdentity:
    stat = file.stat()
    return wire.FileIdentity(
        name=file.name, inode=stat.st_ino, size=stat.st_size, modified_ns=stat.st_mtime_ns
    )


def _new_staging_folder(beside: Path) -> Path:
    folder = beside / STAGING_FOLDER / uuid.uuid4().hex
    try:
        folder.mkdir(parents=True)
    except FileNotFoundError:  # `unstage` removed the parent in between
        folder.mkdir(parents=True)
    return folder


def secure(step: int, source: Any) -> wire.Checkpoint:
    """A folder, a URL or a live model, with a ticket by which the sidecar can ask for its files."""
    if not isinstance(source, str | os.PathLike):
        checkpoint = stage_model(step, source)
    elif is_url(path := os.fsdecode(source).removeprefix("file://")):
        checkpoint = wire.Checkpoint(step=step, path=path, called_at_us=time.time_ns() // 1000)
    else:
        checkpoint = stage(step, Path(path).expanduser().absolute())
    checkpoint.ticket = uuid.uuid4().hex
    return checkpoint


def stage(step: int, folder: Path) -> wire.Checkpoint:
    """Where links are impossible, the sidecar uses the folder itself and checks the same identities."""
    checkpoint = wire.Checkpoint(step=step, path=str(folder))
    try:
        weights = weight_files(folder)
        checkpoint.files.extend([identify(file) for file in weights])
        if weights:
            staged = _new_staging_folder(folder.parent)
            checkpoint.staged_path = str(staged)
            for file in weights:
                os.link(file.resolve(), staged / file.name)
            # Copied, since the next save rewrites these in place.
            for name in DESCRIPTION_FILES:
                with suppress(FileNotFoundError):
                    shutil.copyfile(folder / name, staged / name)
    except OSError:
        unstage(checkpoint.staged_path)
        checkpoint.staged_path = ""
    # Otherwise the sidecar would look, and might find a folder of its own under this name.
    if not checkpoint.files:
        checkpoint.failure = NO_WEIGHTS if os.path.isdir(folder) else "no such folder; it must be saved first"
    return checkpoint


def stage_model(step: int, model: Any) -> wire.Checkpoint:
    while not hasattr(model, "save_pretrained") and hasattr(model, "module"):
        model = model.module
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"a checkpoint is a folder or a model with save_pretrained, not {type(model).__name__}"
        )
    checkpoint = wire.Checkpoint(step=step)
    try:
        # Beside the trainer's work: the temporary folder is often small or in memory.
        checkpoint.staged_path = str(_new_staging_folder(Path.cwd()))
        model.save_pretrained(checkpoint.staged_path)
        checkpoint.files.extend(map(identify, weight_files(Path(checkpoint.staged_path))))
        checkpoint.failure = "" if checkpoint.files else NO_WEIGHTS
    except Exception as error:
        # Most likely a full disk. The sidecar reports a failed read, and training goes on.
        logging.getLogger("holdlight").exception("holdlight: could not save the model at step %d", step)
        unstage(checkpoint.staged_path)
        checkpoint.failure = f"the trainer could not save it ({type(error).__name__})"
    return checkpoint


def unstage(staged_path: str) -> None:
    """Remove a staging folder, and nothing that is not one."""
    folder = Path(os.path.realpath(staged_path))
    if staged_path and folder.parent.name == STAGING_FOLDER:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # others are still in it
            folder.parent.rmdir()
