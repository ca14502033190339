"""A few episodes of a harness on the starting model."""

import time
from collections import Counter
from statistics import fmean

from holdlight_sidecar.engines.interface import ReadingEngine
from holdlight_sidecar.preflight.finding import Finding, Status
from holdlight_sidecar.preflight.read_checks import SOME
from holdlight_sidecar.reads.sampling import HarnessTask, sample_and_grade
from holdlight_sidecar.reads.setup import HarnessSet
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.sets.harness.running import HarnessFailed

MOST_CASES = 8


def check_harness(engine: ReadingEngine, read_set: HarnessSet, most: int) -> Finding:
    outcomes: list[CaseScores | HarnessFailed] = []
    began = time.monotonic()
    sample_and_grade(
        engine, [HarnessTask(read_set, outcomes.append, outcomes.append, trial_cases=min(most, MOST_CASES))]
    )
    [outcome] = outcomes
    if isinstance(outcome, HarnessFailed):
        shown = {"in detail": outcome.detail} if outcome.detail else {}
        return Finding(
            "harness", "failed", f"No read: {outcome}.", "Mend the task or its settings.", shown=shown
        )
    return _describe(outcome, read_set, time.monotonic() - began)


def _describe(episodes: CaseScores, read_set: HarnessSet, seconds: float) -> Finding:
    rows, settings = episodes.samples.to_pylist(), read_set.settings
    scores = [row["score"] for row in rows if row["score"] is not None]
    faults = Counter(row["fault"] or "it has no score" for row in rows if row["score"] is None)
    cut = episodes.share_with("finish_reason", "length") or 0
    summary = f"{len(rows):,} episodes of {len(episodes.by_case):,} cases took {seconds:.0f} s."
    if scores:
        summary += f" The starting model scores {fmean(scores):.3g} on them."
    status: Status = "warning"
    if not all(settings.score_low <= score <= settings.score_high for score in scores):
        summary += f" Scores run from {min(scores):g} to {max(scores):g}, outside the set's range."
        status, cure = "failed", "Give the set a score_low and a score_high."
    elif faults:
        summary += f" {faults.total():,} are unscorable: {faults.most_common(1)[0][0]}."
        cure = "Unscorable episodes are left out of every comparison: mend the task or its sandbox."
        status = "failed" if faults.total() > SOME * len(rows) else "warning"
    elif cut > SOME:
        summary += f" {cut:.0%} were cut off by a limit."
        cure = "Raise the set's max_tokens, or the task's own limits."
    elif set(scores) == {settings.score_high if settings.lower_is_better else settings.score_low}:
        cure = (
            "No fall can show from the worst score. See whether the model's tool calls and answers are found."
        )
    else:
        status, cure = "ok", ""
    transcript = next((row["completion"] for row in rows if row["completion"]), None)
    figures = {
        "episodes": len(rows),
        "score": fmean(scores) if scores else None,
        "unscorable_share": faults.total() / len(rows),
        "truncated_share": cut,
        "seconds": seconds,
    }
    shown = {"an episode": transcript} if transcript else {}
    return Finding("harness", status, summary, cure, figures, shown, estimate=True)
