"""What the trainers' callbacks and `holdlight follow` have in common."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from holdlight.encode import encodable
from holdlight.integrations.layouts import Saved
from holdlight.run import Run
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict

RUN_ID_FILE = "holdlight_run_id"
_STATE_NUMBERS = {"clear": 1, "unresolved": 0, "hold": -1}

log = logging.getLogger("holdlight")


def announce(run: Run, saved: Saved, scratch: Path) -> None:
    """Without weights it is a failed read, whose reason names the trainer's setting."""
    try:
        if saved.weights:
            run.checkpoint(saved.step, saved.readable(scratch))
            return
        problem = saved.layout.problem
    except (OSError, ValueError) as error:
        problem = f"its adapter could not be taken out: {error}"
    log.warning("holdlight: %s: %s", saved.folder, problem)
    failed = wire.Checkpoint(step=saved.step, path=encodable(str(saved.folder)), failure=encodable(problem))
    run._post(wire.Upload(checkpoint=failed))


def figures(verdict: Verdict) -> dict[str, float]:
    """A verdict as the numbers that a trainer's reporters can plot."""
    named = {
        "state": _STATE_NUMBERS[verdict.state],
        "read_step": verdict.step,
        "score": verdict.score,
        "reference": verdict.reference,
    }
    return {f"holdlight/{name}": value for name, value in named.items() if value is not None}


def note_run(run: Run, checkpoint: Path) -> None:
    with suppress(OSError):
        (checkpoint / RUN_ID_FILE).write_text(run.id)


def resuming(checkpoint: Path, step: int) -> dict[str, Any]:
    """The keywords with which `connect` continues the run that saved a checkpoint."""
    with suppress(OSError):
        if run_id := (checkpoint / RUN_ID_FILE).read_text().strip():
            return {"resume": run_id, "resume_step": step}
    log.warning("holdlight: %s names no run, so this is a new one", checkpoint)
    return {}
