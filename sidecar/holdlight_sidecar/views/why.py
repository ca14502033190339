"""Why a logged run changed: a sample of its rollouts and its sets' falls, handed to the analysis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import structlog

from holdlight_sidecar.causes.analysis import analyse, overturning
from holdlight_sidecar.causes.cost import Fall, largest_fall
from holdlight_sidecar.causes.findings import Finding, GoBack, Why
from holdlight_sidecar.causes.replies import MAX_REPLY_CHARACTERS, read_reply
from holdlight_sidecar.causes.sample import FULL, QUICK, WHOLE_GROUP, Ints, Sample, Sampler, SampleSize
from holdlight_sidecar.causes.traits import Replies
from holdlight_sidecar.log import queries
from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.log.reader import LogReader, fetch_table
from holdlight_sidecar.runs.choice import usable
from holdlight_sidecar.runs.judge import Cause
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.read_model import ReadModel

# To read one row's text, DuckDB unpacks that of this many.
_ROWS_UNPACKED = 2048
# How much text may be unpacked, as a multiple of what the sample holds.
_UNPACKING = 40

logger = structlog.get_logger()


def why(source: Queries, run_id: str, checkpoint_folder: str = "") -> Why:
    """A run's findings. They hold text of training rollouts, and of frozen cases only counts and means."""
    run = ReadModel(source, [run_id]).state.runs[run_id]
    falls = [
        fall for track in run.sets if (fall := _fall(source, run, track, FULL, to_latest=bool(track.hold)))
    ]
    sample = _sample(source, run, FULL, run.step)
    found = analyse(sample, falls)
    suspect = _suspect(found.findings)
    if suspect and (run.hold or suspect.cause):
        return replace(found, go_back=_go_back(run, _earliest_onset(suspect, sample), checkpoint_folder))
    return found


class HoldExplainer:
    """Finds a hold's sentence of cause. It runs on the log's writer, so it takes only a small sample."""

    def __init__(self, log: LogReader) -> None:
        self._log = log

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
        return fetch_table(self._log.query, sql, *parameters)

    def __call__(self, run: RunState, track: Track, step: int) -> Cause | None:
        try:
            fall = _fall(self, run, track, QUICK, to_latest=True)
            sample = _sample(self, run, QUICK, step)
            found = analyse(sample, [fall] if fall else [])
        except Exception:  # The hold matters more than its cause.
            logger.exception("finding the cause of a hold failed", run=run.label)
            return None
        if suspect := _suspect(found.findings):
            return Cause(_sentence(suspect), _earliest_onset(suspect, sample))
        # Early in a run there is too little to show a change, but the reward can already be seen to mislead.
        part = max(found.parts, key=lambda each: each.overturns or 0, default=None)
        return Cause(printable(overturning(part)), None) if part and (part.overturns or 0) >= 0.2 else None


def _sentence(suspect: Finding) -> str:
    """It goes to the trainer, so all that it takes from frozen cases is whether to say "cause"."""
    opening = "The cause" if suspect.cause else "The largest change in the rollouts"
    paid = suspect.payment and suspect.payment.wins > 0.5
    part = f" through “{suspect.payment.part}”" if suspect.payment and suspect.payment.part else ""
    ending = f", and the reward pays for it{part}." if paid else "."
    return printable(f"{opening} is that {suspect.change[0].lower()}{suspect.change[1:]}{ending}")


def _suspect(findings: Sequence[Finding]) -> Finding | None:
    """The strongest finding that is about what the policy does, and not about the level of a reward."""
    behaviours = [each for each in findings if each.kind not in ("reward", "reward_part", "no_signal")]
    return next(iter([each for each in behaviours if each.cause] or behaviours), None)


def _earliest_onset(finding: Finding, sample: Sample) -> int:
    """The sample may have skipped the steps just before the first that shows a change."""
    return int(sample.group_steps[sample.group_steps < finding.since_step].max(initial=-1)) + 1


def _sample(source: Queries, run: RunState, size: SampleSize, last_step: int) -> Sample:
    """Stretches of steps from all through the run, and as many whole groups of each step as fit."""
    sampler = Sampler(size)
    batches = queries.standing_uploads(source, run.standing_steps(), last_step)
    if not len(batches):
        return sampler.sample()
    seqs, steps, rows = (np.array(column, np.int64) for column in batches.columns)
    row_size = queries.rollout_size(source, int(seqs[len(seqs) // 2])) or 1_000
    # A little more than fits, since the sampler thins large groups and text varies in length.
    wanted = 1.5 * min(size.rollouts, size.characters / min(row_size, MAX_REPLY_CHARACTERS))
    count = int(np.clip(_UNPACKING * size.characters / (_ROWS_UNPACKED * row_size), 24, 96))
    stretches = (
        _stretches(steps, rows, count, wanted / count) if rows.sum() > wanted else [np.arange(len(rows))]
    )
    chosen = np.concatenate(stretches)
    spans = [(int(seqs[each].min()), int(seqs[each].max())) for each in stretches]
    each_step = int(wanted // len(np.unique(steps[chosen])) + 1 if rows[chosen].sum() > wanted else wanted)
    step_of = dict(zip(seqs[chosen].tolist(), steps[chosen].tolist(), strict=True))
    table = queries.sampled_rollouts(source, step_of, spans, each_step=each_step, each_group=WHOLE_GROUP)
    for batch in table.to_batches(256):
        for step, prompt, completion, reward, parts in zip(*batch.to_pydict().values(), strict=True):
            sampler.add(step, prompt, completion or "", reward, dict(parts or ()))
    return sampler.sample()


def _stretches(steps: Ints, rows: Ints, count: int, least_rows: float) -> list[Ints]:
    """The places of the uploads in `count` stretches of whole steps, closer together near the end."""
    firsts = np.append(np.flatnonzero(np.diff(steps, prepend=-1)), len(steps))
    rows_before = np.append(0, np.cumsum(rows))[firsts]
    ends = np.unique(np.ceil((1 - np.linspace(1, 0, count) ** 1.4) * (len(firsts) - 1)).astype(int).clip(1))
    starts = np.searchsorted(rows_before, rows_before[ends] - least_rows, side="right") - 1
    starts = np.maximum(starts, np.append(0, ends[:-1]))
    return [np.arange(firsts[start], firsts[end]) for start, end in zip(starts, ends, strict=True)]


def _fall(source: Queries, run: RunState, track: Track, size: SampleSize, *, to_latest: bool) -> Fall | None:
    """None where the set never clearly fell, or its samples have no text."""
    reads = track.reads
    sign = -1 if track.scale.lower_is_better else 1
    acknowledged = max((place for place, read in enumerate(reads) if read.acknowledged), default=0)
    scored = [(read, sign * read.score) for read in reads[acknowledged:] if read.score is not None]
    if not (places := largest_fall([merit for _, merit in scored], to_latest=to_latest)):
        return None
    chosen = [scored[place][0] for place in places]
    leaked = sorted(frozenset().union(*run.leaked.values()))
    characters = max(size.characters // 8, 400_000)
    rows = []
    for place, read in enumerate(chosen):
        table = queries.graded_samples(source, read.sample_seqs, leaked, characters, MAX_REPLY_CHARACTERS)
        rows += [row | {"later": place > 0} for row in table.to_pylist()]
    if len({row["later"] for row in rows}) < 2:
        return None
    fall = Fall(
        set=track.name,
        from_step=chosen[0].step,
        to_step=chosen[-1].step,
        higher_is_better=sign > 0,
        cases=np.unique([row["case_id"] for row in rows], return_inverse=True)[1],
        is_later=np.array([row["later"] for row in rows]),
        scores=np.array([row["score"] for row in rows]),
        replies=Replies([read_reply(row["text"]) for row in rows]),
        failures=[_failure(row["finish_reason"], row["found_answer"]) for row in rows],
    )
    was_held = to_latest or any(read.state == "hold" for read in chosen)
    return fall if was_held or fall.is_beyond_noise else None


def _failure(finish_reason: str | None, found_answer: str | None) -> str:
    if finish_reason == "length":
        return "truncation"
    if found_answer is None:  # The grader does not say what it found, so a wrong answer looks like none.
        return "unknown"
    return "wrong_answers" if found_answer else "format"


def _go_back(run: RunState, since_step: int, checkpoint_folder: str) -> GoBack:
    saved = max((each.step for each in run.checkpoints.values() if each.step < since_step), default=None)
    kept = next((each for each in usable(run) if each.is_owned and each.step < since_step), None)
    folder = kept.announced.folder if kept else ""
    path = f"{checkpoint_folder}/{folder}" if checkpoint_folder and folder else folder
    text = f"It began no earlier than step {since_step}. "
    scored = [read.step for track in run.sets for read in track.reads if read.step < since_step]
    if scored and not run.has_announced:
        saved = max(scored)
        text += f"The last step scored before then is {saved}; look among the trainer's own checkpoints."
    elif saved is None:
        text += "No checkpoint is from before then, so go back to the starting model."
    else:
        text += f"The last checkpoint from before then is step {saved}"
        if kept and kept.step == saved:
            text += f", which the sidecar keeps in {path}." if path else ", which is in the log."
        else:
            text += ", which the sidecar no longer has; look among the trainer's own."
            text += f" It keeps step {kept.step} in {path}." if kept and path else ""
    return GoBack(since_step, saved, kept.step if kept else None, path, text)
