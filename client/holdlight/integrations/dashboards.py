"""Verdicts as numbers that a trainer's own dashboards can plot."""

from holdlight.run import Run
from holdlight.verdict import Verdict

READ_STEP = "holdlight/read_step"
_STATE_NUMBERS = {"clear": 1, "unresolved": 0, "hold": -1}

Figures = dict[str, float]


def latest_figures(verdict: Verdict) -> Figures:
    """What the trainer knows now, to be logged at its own step."""
    # The score is the first set's, which may not have been read yet at the step where another held.
    first = next(iter(verdict.sets.values()), verdict)
    named = {
        "state": _STATE_NUMBERS[verdict.state],
        "read_step": first.step,
        "score": verdict.score,
        "reference": verdict.reference,
    }
    return {f"holdlight/{name}": value for name, value in named.items() if value is not None}


class UnplottedReads:
    """The reads of a run that its dashboards lack, each to be plotted at the step that was read."""

    def __init__(self, run: Run) -> None:
        self._heard = run._sender.heard
        self._by_step: dict[int, Figures] = {}
        self._latest: dict[str, tuple[int, float]] = {}

    def take(self) -> tuple[int, Figures] | None:
        """The oldest step that has new figures, with those of all its sets."""
        while self._heard:
            verdict = self._heard.popleft()
            for name, each in (verdict.sets or {verdict.set or "scores": verdict}).items():
                # A run's verdict repeats the latest of every set, and a failed read has no score.
                if each.step is not None and each.score is not None:
                    self._add(name, each, read=(each.step, each.score))
        step = next(iter(self._by_step), None)
        return None if step is None else (step, self._by_step.pop(step))

    def _add(self, name: str, verdict: Verdict, read: tuple[int, float]) -> None:
        if self._latest.get(name) == read:
            return
        self._latest[name] = step, score = read
        figures = {"score": score, "state": _STATE_NUMBERS[verdict.state]}
        if verdict.score_interval:
            figures["score_low"], figures["score_high"] = verdict.score_interval
        if verdict.reference is not None:
            figures["reference"] = verdict.reference
        figures |= {f"pass_at_{k}": each.score for k, each in verdict.pass_at.items()}
        self._by_step.setdefault(step, {}).update(
            {f"holdlight/{name}/{figure}": value for figure, value in figures.items()}
        )
