"""Securing a checkpoint during the call, so that the trainer may delete it straight afterwards."""

import logging
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from holdlight.v1 import trainer_pb2 as wire

STAGING_FOLDER = ".holdlight-staged"
DESCRIPTION_FILES = ("config.json", "adapter_config.json", "model.safetensors.index.json")


def weight_files(folder: Path) -> list[Path]:
    """A folder's weights, without the optimizer state that may lie beside them."""
    found = sorted(folder.glob("*.safetensors"))
    return [file for file in found if file.name.startswith(("model", "adapter_model"))] or found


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


def stage(step: int, folder: Path) -> wire.Checkpoint:
    """Where links are impossible, the sidecar uses the folder itself and checks the same identities."""
    checkpoint = wire.Checkpoint(step=step, path=str(folder))
    try:
        weights = weight_files(folder)
        checkpoint.files.extend(map(identify, weights))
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
    except Exception:
        # Most likely a full disk. The sidecar reports a failed read, and training goes on.
        logging.getLogger("holdlight").exception("holdlight: could not save the model at step %d", step)
        unstage(checkpoint.staged_path)
    return checkpoint


def unstage(staged_path: str) -> None:
    """Remove a staging folder, and nothing that is not one."""
    folder = Path(os.path.realpath(staged_path))
    if folder.parent.name == STAGING_FOLDER:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # others are still in it
            folder.parent.rmdir()
