"""What a trial read shows: the starting score, truncation, the set's resolution and the time it takes."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, linear_regression, pvariance

import numpy as np

from holdlight_sidecar.engines.interface import ReadingEngine, Sample
from holdlight_sidecar.preflight.finding import Finding, Status
from holdlight_sidecar.reads.sampling import Draw, Graded, HarnessTask, Task, once, sample_and_grade
from holdlight_sidecar.reads.setup import HarnessSet, ReadSet
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.grading import Grade
from holdlight_sidecar.sets.harness.harnesses import HarnessFailed
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.stats import power
from holdlight_sidecar.stats.hold.paired import Precision, mean_interval

SOME, MOST = 0.05, 0.5
# The share of right-or-wrong cases that differ between neighbouring checkpoints of an RL run.
FLIPPING = 0.2
SLOW_READ_SECONDS = 3600
# What recipes for reasoning models commonly allow.
REASONING_TOKENS = 16_384
MOST_HARNESS_CASES = 8


@dataclass(frozen=True)
class Trial:
    """A read of the starting model on some of one set's cases."""

    too_long: int
    cases: int
    all_cases: int
    graded: Sequence[Graded]
    seconds: float

    @property
    def samples(self) -> list[Sample]:
        return [each.sample for each in self.graded]

    @property
    def grades(self) -> list[Grade]:
        return [each.grade for each in self.graded]

    @property
    def partial(self) -> bool:
        return self.cases < self.all_cases

    @property
    def basis(self) -> str:
        if self.partial:
            return f"an estimate from {self.cases:,} of {self.all_cases:,} cases"
        return f"all {self.cases:,} cases"


def chosen_cases(total: int, most: int) -> list[int]:
    """At random, since files are often sorted by difficulty, and the same ones every time."""
    return sorted(random.Random(0).sample(range(total), min(total, most)))


def try_set(
    engine: ReadingEngine, read_set: ReadSet, too_long: int, most: int, on_progress: Callable[[str], object]
) -> Trial:
    """Reads up to `most` of a set's cases on the loaded weights. Raises as the engine does."""
    chosen, began = chosen_cases(len(read_set.cases), most), time.monotonic()
    draws = [Draw(case, sample) for case in chosen for sample in range(read_set.sampling.samples)]
    graded: list[Graded] = []

    def take(batch: Sequence[Graded]) -> None:
        graded.extend(batch)
        on_progress(f"{len(graded):,} of {len(draws):,}")

    sample_and_grade(engine, [Task(read_set, once(draws), take)])
    return Trial(too_long, len(chosen), len(read_set.cases), graded, time.monotonic() - began)


def check_score(trial: Trial, settings: Settings) -> Finding:
    low, span = settings.score_low, settings.score_high - settings.score_low
    faults = Counter(
        grade.fault or "the grader gave no score" for grade in trial.grades if grade.score is None
    )
    unscorable = faults.total() / len(trial.grades)
    figures: dict[str, object] = {"unscorable_share": unscorable}
    summary, cure = "", ""
    if shares := _case_shares(trial, settings):
        score, least, most = (low + span * each for each in mean_interval(np.array(shares), None))
        figures |= {"score": score, "low": least, "high": most}
        summary = f"The starting model scores {score:.3g} ({least:.3g} to {most:.3g}; {trial.basis}). "
    if faults:
        summary += f"{unscorable:.0%} of its completions are unscorable: {faults.most_common(1)[0][0]}."
        cure = "Unscorable cases are left out of every comparison: mend the grader, or those cases."
    elif set(shares) == {float(settings.lower_is_better)}:
        summary += "No fall can show from the worst score, and the grader may not find the model's answers."
        cure = "Ask for the grader's format with --system-prompt, raise --max-tokens, or use easier cases."
    elif set(shares) == {float(not settings.lower_is_better)}:
        summary += "No gain can show from the best score."
        cure = "Use harder cases."
    shown = {"a completion": next((s.completion for s in trial.samples if s.completion), "")} if cure else {}
    status: Status = "failed" if unscorable > SOME else "warning" if cure else "ok"
    return Finding("score", status, summary.strip(), cure, figures, shown, trial.partial)


def check_truncation(trial: Trial, settings: Settings) -> Finding:
    written = [each for each in trial.samples if each.completion is not None]
    cut = sum(each.finish_reason == "length" for each in written) / max(len(written), 1)
    longest = max((each.tokens for each in written if each.finish_reason != "length"), default=0)
    summary = f"{cut:.0%} of completions are cut off at {settings.max_tokens:,} tokens ({trial.basis})."
    if longest:
        summary += f" The longest that ended by itself has {longest:,}."
    if unanswered := sum(bool(each.reasoning) and not each.completion for each in written):
        summary += f" {unanswered / len(written):.0%} never get past their reasoning, and so give no answer."
    advised = _advised_length(written, settings.max_tokens) if cut > SOME else None
    cures = []
    if advised:
        cures.append(
            f"Try --max-tokens {advised}, or the trainer's own limit if that is higher;"
            " otherwise the score measures length."
        )
    if too_long := trial.too_long:
        summary += f" {too_long:,} of {trial.all_cases:,} prompts do not fit in the model's context."
        cures.append("Shorten or remove the cases that do not fit.")
    failed = cut > MOST or too_long > SOME * trial.all_cases
    figures = {
        "truncated_share": cut,
        "longest_tokens": longest,
        "prompts_too_long": too_long,
        "advised_max_tokens": advised,
    }
    status: Status = "failed" if failed else "warning" if cures else "ok"
    return Finding("truncation", status, summary, " ".join(cures), figures, estimate=trial.partial)


def _advised_length(samples: Sequence[Sample], limit: int) -> int:
    """A power of two that about 99% of completions should fit in, and at least twice the present limit."""
    ended = sorted(each.tokens for each in samples if each.finish_reason != "length" and each.tokens)
    if len(ended) >= max(5, len(samples) / 4):
        # Lengths are roughly log-normal, and those that ended are the lower quantiles of them all.
        quantile = NormalDist().inv_cdf
        quantiles = [quantile((rank + 0.5) / len(samples)) for rank in range(len(ended))]
        spread, centre = linear_regression(quantiles, [math.log(tokens) for tokens in ended])
        wanted = min(math.exp(centre + spread * quantile(0.99)), 32 * limit)
    elif any(each.reasoning for each in samples):
        wanted = REASONING_TOKENS
    else:
        wanted = 4 * limit
    return 1 << math.ceil(math.log2(max(wanted, 2 * limit)))


def check_decoding(trial: Trial, settings: Settings) -> Finding:
    if settings.temperature:
        return Finding("decoding", "ok", f"Completions are sampled at temperature {settings.temperature:g}.")
    if not any(each.reasoning for each in trial.samples):
        return Finding("decoding", "ok", "Decoding is greedy, and the model replies without reasoning first.")
    summary = "The model reasons before it replies, and greedy decoding can make such a model repeat itself."
    cure = "Give --temperature and --top-p as its model card advises, which is often 0.6 and 0.95."
    return Finding("decoding", "warning", summary, cure)


def check_resolution(cases: Sequence[Case], trial: Trial | None, settings: Settings) -> Finding:
    """By the formula of a verdict's `resolvable`, with a spread that has to be assumed before training."""
    span, tolerance = settings.score_high - settings.score_low, settings.tolerance
    shares = _case_shares(trial, settings) if trial else []
    given = {grade.score for grade in trial.grades} if trial else set()
    if len(shares) > 1 and given - {settings.score_low, settings.score_high, None}:
        variance = min(2 * pvariance(shares), FLIPPING / settings.samples)
        assumed = "scores differ between checkpoints about as much as between cases"
    else:
        variance, assumed = FLIPPING / settings.samples, f"{FLIPPING:.0%} of answers flip between checkpoints"
    independent = len({case.cluster or (case.id,) for case in cases})
    units = max(independent * settings.budget, 1)
    error = math.sqrt(variance / units)
    drop = Precision(error, units).resolvable(tolerance)
    counted = "cases" if independent == len(cases) else "clusters"
    needed = power.cases_needed(math.sqrt(max(variance, tolerance * (1 - tolerance))), tolerance)
    needed = math.ceil(needed / settings.budget)
    summary = (
        f"One read of {units:,.0f} {counted} resolves a drop of about {drop * span:.2g}, if {assumed}."
        f" The tolerance is {tolerance * span:.2g}."
    )
    cure = (
        f"Smaller drops show only over several reads, and verdicts will often be unresolved. Use about"
        f" {needed:,} {counted}, or more --samples at a temperature, or raise --tolerance."
    )
    figures = {"resolvable": drop * span, "tolerance": tolerance * span, "cases_needed": needed}
    if independent >= needed:
        return Finding("resolution", "ok", summary, figures=figures, estimate=True)
    return Finding("resolution", "warning", summary, cure, figures, estimate=True)


def check_time(trial: Trial, settings: Settings) -> Finding:
    seconds = trial.seconds * trial.all_cases / trial.cases
    tokens = sum(each.tokens for each in trial.samples) * trial.all_cases / trial.cases
    took = f"{seconds:.2g} s" if seconds < 99 else f"{seconds / 60:,.0f} minutes"
    summary = f"A full read takes about {took} and writes {tokens:,.0f} tokens ({trial.basis})."
    summary += " Checkpoints that come faster than reads are skipped."
    figures = {"read_seconds": seconds, "completion_tokens": round(tokens)}
    if seconds <= SLOW_READ_SECONDS:
        return Finding("time", "ok", summary, figures=figures, estimate=trial.partial)
    faster = "Raise --endpoint-concurrency" if settings.endpoint else "Give the engine GPUs with --gpu"
    cure = f"{faster}, or read a share of the set with --budget."
    return Finding("time", "warning", summary, cure, figures, estimate=trial.partial)


def _case_shares(trial: Trial, settings: Settings) -> list[float]:
    """Each scorable case's mean, as a share of the range."""
    low, high = settings.score_low, settings.score_high
    by_case: dict[int, list[float]] = {}
    for draw, _, grade in trial.graded:
        if grade.score is not None:
            by_case.setdefault(draw.case, []).append((grade.score - low) / (high - low))
    return list(map(fmean, by_case.values()))


def check_harness(engine: ReadingEngine, read_set: HarnessSet, most: int) -> Finding:
    """Tries a few episodes of a harness on the loaded weights."""
    outcomes: list[CaseScores | HarnessFailed] = []
    began = time.monotonic()
    task = HarnessTask(read_set, outcomes.append, outcomes.append, trial_cases=min(most, MOST_HARNESS_CASES))
    sample_and_grade(engine, [task])
    [outcome] = outcomes
    if isinstance(outcome, HarnessFailed):
        shown = {"in detail": outcome.detail} if outcome.detail else {}
        return Finding(
            "harness", "failed", f"No read: {outcome}.", "Mend the task or its settings.", shown=shown
        )
    return _describe_episodes(outcome, read_set, time.monotonic() - began)


def _describe_episodes(episodes: CaseScores, read_set: HarnessSet, seconds: float) -> Finding:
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
