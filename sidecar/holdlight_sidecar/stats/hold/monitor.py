"""One run's evidence, and the verdict on its next read."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from holdlight_sidecar.stats.hold import levels
from holdlight_sidecar.stats.hold.course import Course, Hold
from holdlight_sidecar.stats.hold.gain import above_baseline
from holdlight_sidecar.stats.hold.history import COUNT, DENSE, SUM, History
from holdlight_sidecar.stats.hold.keeping import spread_by_age
from holdlight_sidecar.stats.hold.layout import WHOLE, Layout
from holdlight_sidecar.stats.hold.paired import mean_interval
from holdlight_sidecar.stats.hold.planner import Planner
from holdlight_sidecar.stats.hold.values import (
    ERROR,
    Design,
    Floats,
    Indices,
    Judgement,
    Read,
    Reference,
    State,
)
from holdlight_sidecar.stats.hold.verdict import Verdict
from holdlight_sidecar.stats.hold.windows import spend

RULE_VERSION = "1"


class Monitor:
    """For each checkpoint, in order of step: `plan` until nothing is left, `judge`, then `record`.

    `looks` counts the reads that the run made under an earlier protocol. `holding` carries over its hold,
    and `since_step` where that fall began, so that reading an older checkpoint again cannot lift it.
    """

    def __init__(
        self, design: Design, *, looks: int = 0, holding: bool = False, since_step: int | None = None
    ) -> None:
        self.design = design
        self.looks = looks
        self._layout = Layout(design)
        self._history = History.empty(self._layout)
        self._planner = Planner(self._layout)
        self._course = Course(holds=[Hold(since_step)] if holding else [])

    @property
    def holding(self) -> bool:
        return self._course.hold is not None

    def plan(self, so_far: Read | None = None) -> Indices:
        """The cases to sample next for the current read; none once it is complete."""
        asked = np.zeros(self.design.cases, bool) if so_far is None else so_far.asked
        if self.design.budget >= 1 or not self._history.reads:
            return self._planner.top_up(asked, 1.0)
        routine = self._planner.top_up(asked, self._planner.routine())
        if so_far is None or len(routine) or self.holding or asked.all():
            return routine
        shortfall = self._verdict(0, so_far).screen().shortfall(self.design.tolerance)
        return self._planner.top_up(asked, self._planner.second_look(asked, shortfall))

    def judge(self, step: int, read: Read) -> Judgement:
        """The verdict on a read. Changes nothing."""
        layout, hold = self._layout, self._course.hold
        shares, asked = layout.shares(read), read.asked & layout.kept
        failed = asked & np.isnan(shares)
        facts = Judgement(
            "hold" if hold else "unresolved",
            "not_recovered" if hold else "unscorable" if failed.any() else "too_few_cases",
            since_step=hold.since_step if hold else None,
            slice=layout.slice_names[hold.group - 1] if hold and hold.group else None,
            unscorable=int(np.count_nonzero(failed)) / max(int(np.count_nonzero(asked)), 1),
        )
        if np.array_equal(failed, asked):
            return replace(facts, good_steps=self.good_steps())
        mean, low, high = map(layout.score, mean_interval(shares, layout.clusters))
        facts = replace(facts, score=mean, score_interval=(min(low, high), max(low, high)))
        if not self._history.reads:
            return replace(facts, reason=facts.reason if hold else "baseline", good_steps=(step,))
        return self._verdict(step, read, shares).judgement(facts, failed)

    def record(self, step: int, read: Read, state: State, since_step: int | None = None) -> None:
        """Fold in a read with its logged verdict, which is believed and not recomputed."""
        course, shares = self._course, self._layout.shares(read)
        scored = not np.isnan(shares).all()
        verdict = self._verdict(step, read, shares)
        if state != "hold":
            course.lift(self._history.reads)
        elif course.hold is None:
            found = verdict.new_hold() if scored and self._history.reads else None
            course.holds.append(replace(found, since=None) if found else Hold(None))
        if scored:
            course.steps.append(step)
            self._history = verdict.history
            self._note_gain(verdict.error)
        self._locate_hold(since_step)
        self._thin()
        self._planner.record(read.asked)
        self.looks += 1

    def exclude(self, indices: ArrayLike) -> None:
        """Leave these cases out of the evidence, past reads included."""
        leaked = np.asarray(indices, np.intp)
        if self._layout.kept[leaked].any():
            self._layout.kept[leaked] = False
            self._history = self._history.without_excluded()

    def acknowledge(self) -> None:
        """Lift a hold, and take the latest read as the reference."""
        self._course.acknowledge(self._history.last(1)[0])

    def rewind(self, step: int) -> None:
        """Start a new attempt from `step`. Later reads, and a hold that they caused, leave the evidence."""
        self._history = self._history.until(self._course.position(step + 1))
        self._course.rewind(step, self._history.last(1))

    def worth_keeping(self, steps_on_disk: Iterable[int]) -> tuple[int, ...]:
        """The few recorded checkpoints that a later hold may name as good, most needed first."""
        course, reads = self._course, self._history.reads
        if not reads:
            return ()
        places = {step: course.position(step) for step in steps_on_disk}
        places = {step: p for step, p in places.items() if p < reads and course.steps[p] == step}
        good = [places[step] for step in self.good_steps() if step in places]
        if course.hold:
            kept = spread_by_age(good[:2], good, reads)
        else:
            # A slide is dated from the reference at the earliest, so this one outlasts any.
            first, last = self._present().reference(None)
            safe = [p for p in good if p <= first][:1] or sorted(p for p in good if p < last)[:1]
            newest = sorted(places.values())[-1:]
            kept = spread_by_age(good[:1] + safe + newest, list(places.values()), reads)
        return tuple(course.steps[position] for position in kept)

    def reference(self) -> Reference | None:
        """What the next read will be compared with; during a hold, the level from before the fall."""
        if not self._history.reads:
            return None
        hold = self._course.hold
        window = self._present().reference(hold, hold.group if hold else WHOLE)
        totals = self._history.window(window)
        means = np.where(totals[COUNT] > 0, totals[SUM] / np.maximum(totals[COUNT], 1), np.nan)
        return Reference(self._layout.score(means), self._course.span(window))

    def _verdict(self, step: int, read: Read, shares: Floats | None = None) -> Verdict:
        history = self._history.with_read(self._layout.shares(read) if shares is None else shares, read.asked)
        return Verdict(self._history, history, self._course, step, self._error())

    def _error(self) -> float:
        return spend(max(self.looks, 1)) * self.design.allowance / ERROR

    def _present(self) -> Verdict:
        return Verdict(self._history, self._history, self._course, 0, self._error())

    def good_steps(self) -> tuple[int, ...]:
        """The recorded steps from before any fall, best first."""
        present, hold = self._present(), self._course.hold
        return present.good_steps(hold, present.reference(hold)) if self._history.reads else ()

    def _note_gain(self, error: float) -> None:
        course, history = self._course, self._history
        if course.gain_shown is None and history.reads > 1 and above_baseline(history, course.fresh, error):
            course.gain_shown = history.reads - 1

    def _locate_hold(self, since_step: int | None) -> None:
        course, hold = self._course, self._course.hold
        if hold is None or hold.since is not None:
            return
        since_step = hold.since_step if since_step is None else since_step
        course.holds[-1] = hold = replace(hold, since_step=since_step)
        since = 0 if since_step is None else course.position(since_step)
        if course.start < since < len(course.steps):
            since = max(self._history.kept_before(since), course.start + 1)
            course.holds[-1] = replace(hold, since=since, earliest=min(hold.earliest or since, since))

    def _thin(self) -> None:
        history, course = self._history, self._course
        if history.reads <= DENSE or history.reads % (DENSE // 4):
            return
        present, hold = self._present(), course.hold
        pinned = {1, *course.starts, course.start + 1}
        ageing = history.reads - DENSE // 2  # the best window before this one outlives its neighbours
        pinned.update(levels.best_window(history, course.start, ageing, WHOLE, present.error))
        if hold:
            pinned.update(present.reference(hold), present.reference(hold, hold.group))
            pinned.update([hold.since or 0, hold.earliest or 0])
        self._history = history.thinned(pinned)
