"""What the trainers' callbacks and `holdlight follow` have in common."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from holdlight.config import flat_config
from holdlight.encode import encodable
from holdlight.integrations.layouts import Saved
from holdlight.run import Run
from holdlight.v1 import trainer_pb2 as wire

RUN_ID_FILE = "holdlight_run_id"

log = logging.getLogger("holdlight")


def announce(run: Run, saved: Saved, scratch: Path) -> None:
    """Announce a save. Without weights it is a failed read, whose reason names the trainer's setting."""
    try:
        if saved.weights:
            run.checkpoint(saved.step, saved.readable(scratch))
            return
        problem = saved.layout.problem
    except (OSError, ValueError) as error:
        problem = f"its adapter could not be taken out: {error}"
    announce_failure(run, saved.step, saved.folder, problem)


def announce_failure(run: Run, step: int, folder: Path, problem: str) -> None:
    log.warning("holdlight: %s: %s", folder, problem)
    failed = wire.Checkpoint(step=step, path=encodable(str(folder)), failure=encodable(problem))
    run._post(wire.Upload(checkpoint=failed), run._attempt_at(step, "checkpoints"))


def method_config(settings: Mapping[str, Any], *, without: re.Pattern[str], given: Any) -> dict[str, str]:
    """A trainer's settings, less those whose dotted names match `without`, and then the user's own."""
    kept = {name: value for name, value in flat_config(settings).items() if not without.search(name)}
    return kept if given is None else kept | flat_config(given)


def note_run(run: Run, checkpoint: Path) -> None:
    """Leave the run's id in a checkpoint, for `resuming` to find."""
    with suppress(OSError):
        (checkpoint / RUN_ID_FILE).write_text(run.id)


def resuming(checkpoint: Path, step: int) -> dict[str, Any]:
    """The keywords with which `connect` continues the run that saved a checkpoint."""
    with suppress(OSError):
        if run_id := (checkpoint / RUN_ID_FILE).read_text().strip():
            return {"resume": run_id, "resume_step": step}
    log.warning("holdlight: %s names no run, so this is a new one", checkpoint)
    return {}
