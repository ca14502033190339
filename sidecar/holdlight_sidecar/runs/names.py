"""People name a run as NAME, NAME#N or its id, and a checkpoint as RUN@STEP, @best or @last-good."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from holdlight.v1.trainer_pb2 import RunInfo
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.choice import best_checkpoint
from holdlight_sidecar.runs.state import Checkpoint, RunState
from holdlight_sidecar.runs.track import Track

MIN_ID_PREFIX = 6
BEST, LAST_GOOD = "best", "last-good"


class Named(Protocol):
    """A run in any of its forms."""

    id: str
    label: str

    @property
    def info(self) -> RunInfo: ...


Run = TypeVar("Run", bound=Named)


def matching_runs(runs: Iterable[Run], wanted: str) -> list[Run]:
    """All the launches of a name, or the one that `name#N`, an id or the start of an id means."""
    runs = list(runs)
    found = [run for run in runs if wanted in (run.info.name, _numbered(run), run.id)]
    return found or [run for run in runs if len(wanted) >= MIN_ID_PREFIX and run.id.startswith(wanted)]


def find_run(runs: Iterable[Run], wanted: str) -> Run:
    runs = list(runs)
    if len(found := matching_runs(runs, wanted)) == 1:
        return found[0]
    if found:
        choices = ", ".join(map(_numbered, found))
        raise InputError(f"{wanted!r} names {len(found)} runs; choose one of {choices}")
    latest = ", ".join(run.label for run in runs[-10:]) or "none"
    raise InputError(f"no run is called {wanted!r}; the latest runs are: {latest}")


def split_checkpoint(text: str) -> tuple[str, str | None]:
    """The run's name, and the step or word after its `@`, if there is one."""
    name, _, which = text.rpartition("@")
    is_step = which.isdecimal() and len(which) <= 18
    return (name, which) if name and (is_step or which in (BEST, LAST_GOOD)) else (text, None)


def policies(run: RunState) -> list[Checkpoint]:
    """A run's checkpoints or, if it announced none, the steps that were scored."""
    if not run.has_announced:
        return [Checkpoint.unannounced(read.step) for read in run.target.reads]
    return [checkpoint for checkpoint in run.checkpoints.values() if not checkpoint.is_earlier_policy]


def find_checkpoint(run: RunState, which: str, target: Track) -> Checkpoint:
    """The policy that a step or a word means. Its id is zero if no checkpoint was announced for it."""
    if which == BEST:
        available = [policy for policy in policies(run) if policy.is_available or not policy.id]
        if best := best_checkpoint(run, available, target) or best_checkpoint(run, policies(run), target):
            return best
        raise InputError(
            f"{run.label} has no checkpoint that was read outside a fall; see `holdlight report`"
        )
    if which == LAST_GOOD:
        if not run.own_verdict.HasField("last_good"):
            raise InputError(f"{run.label} has no last good checkpoint; see `holdlight status`")
        if good := run.checkpoints.get(run.own_verdict.last_good.checkpoint_id):
            return good
    step = run.own_verdict.last_good.step if which == LAST_GOOD else int(which)
    # A step that was saved twice means the save that was read.
    was_read = {read.checkpoint_id for read in target.reads}
    known = [Checkpoint.unannounced(read.step) for read in target.reads]
    known += [*filter(None, [run.start]), *sorted(policies(run), key=lambda policy: policy.id in was_read)]
    if found := next((policy for policy in reversed(known) if policy.step == step), None):
        return found
    steps = ", ".join(map(str, sorted({policy.step for policy in known})[-20:])) or "none"
    raise InputError(f"{run.label} has no such read or checkpoint; its latest are at steps: {steps}")


def _numbered(run: Named) -> str:
    return f"{run.label}#1" if run.label == run.info.name else run.label
