"""A timeline as arrays to draw, split into what counted at a given time and what did not."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from holdlight_sidecar.tui.canvas import Floats, Span
from holdlight_sidecar.views.timeline import Moment, Timeline

STEP, VALUE, LOW, HIGH, REFERENCE = range(5)


@dataclass(frozen=True)
class Curves:
    """Each array has a row for each point, by rising step."""

    counted: Floats
    others: list[Floats]
    """Abandoned by a resume, read under another protocol, or still to come."""

    @classmethod
    def split(cls, points: Floats, counted: Sequence[bool], branches: Sequence[Hashable]) -> "Curves":
        """A stretch that does not count starts from the point before it, if that is of its branch."""
        counts = np.array(counted, bool)
        turns = np.array([one != other for one, other in pairwise(branches)], bool)
        cuts = [0, *np.flatnonzero(turns | np.diff(counts)) + 1, len(points)]
        others = [
            _by_step(points[start - bool(start and not turns[start - 1]) : end])
            for start, end in pairwise(cuts)
            if not counts[start:end].all()
        ]
        return cls(_by_step(points[counts]), others)

    @property
    def everything(self) -> Floats:
        return np.concatenate([self.counted, *self.others])


@dataclass(frozen=True)
class Series:
    """What a chart draws of one run on one set."""

    title: str
    scores: Curves
    rewards: Curves
    verdicts: list[Moment]
    """Those that counted."""
    resumes: list[int]
    acknowledgements: list[int]
    last_good: int | None
    """The step of the last good checkpoint, while the run is on hold."""

    @classmethod
    def of(cls, history: Timeline, seq: int, name: str | None = None) -> "Series":
        """The series of a set, by default the target, as things stood at `seq`."""
        moments = history.of_set(name)
        # A read that was judged again under its protocol is one point, and not a line back to itself.
        judged_last = {(each.issued.read_id, each.protocol): each for each in moments if each.seq <= seq}
        scored = [
            each
            for each in moments
            if each.score is not None and judged_last.get((each.issued.read_id, each.protocol), each) is each
        ]
        scores = Curves.split(
            np.array(list(map(_score_row, scored)), float).reshape(-1, 5),
            [each.stands_at(seq) for each in scored],
            [(each.protocol, each.resumes) for each in scored],
        )
        rewards = history.rewards
        told = next((each for each in reversed(history.verdicts) if each.seq <= seq), None)
        held = told.verdict if told and told.state == "hold" else None
        return cls(
            title=(name or history.run.target.name) if len(history.run.sets) > 1 else "frozen score",
            scores=scores,
            rewards=Curves.split(
                np.array([[each.step for each in rewards], [each.mean for each in rewards]], float).T,
                [each.stands_at(seq) for each in rewards],
                [each.resumes for each in rewards],
            ),
            verdicts=[each for each in moments if each.stands_at(seq)],
            resumes=[each.step for each in history.resumes if each.seq <= seq],
            acknowledgements=[each.step for each in history.acknowledgements if each.seq <= seq],
            last_good=held.last_good.step if held and held.HasField("last_good") else None,
        )


@dataclass(frozen=True)
class Frame:
    """The ranges of the axes. Charts side by side share one."""

    steps: Span
    scores: Span
    rewards: Span | None

    @classmethod
    def around(cls, runs: Sequence[Series]) -> "Frame":
        scores = np.concatenate([run.scores.everything for run in runs])
        rewards = np.concatenate([run.rewards.everything for run in runs])
        steps = np.r_[scores[:, STEP], rewards[:, STEP], [each.step for run in runs for each in run.verdicts]]
        first, last = (steps.min(), steps.max()) if len(steps) else (0, 0)
        return cls(
            steps=(first, max(last, first + 1)),
            scores=padded(scores[:, VALUE:]) if len(scores) else (0, 1),
            rewards=padded(rewards[:, VALUE]) if len(rewards) else None,
        )


def version_of(history: Timeline) -> Hashable:
    """Returns a value that changes whenever the run's chart gains a point."""
    return id(history), len(history.moments), len(history.rewards)


def _score_row(moment: Moment) -> tuple[float, ...]:
    verdict = moment.verdict
    reference = verdict.reference.level if verdict.HasField("reference") else np.nan
    return moment.step, (score := verdict.score).value, score.low, score.high, reference


def _by_step(points: Floats) -> Floats:
    return points[np.argsort(points[:, STEP], kind="stable")]


def padded(values: Floats) -> Span:
    """The range of an axis for these values."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    size = max(abs(low), abs(high))
    margin = (high - low) / 25 if high - low > 1e-9 * size else size / 2 or 0.5
    return low - margin, high + margin
