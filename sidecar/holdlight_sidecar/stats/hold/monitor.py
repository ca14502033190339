"""The hold rule for one set of one run: what to read, the verdict on a read, and what to keep."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from holdlight_sidecar.stats.hold import curve
from holdlight_sidecar.stats.hold.boundary import group_shares, unspent
from holdlight_sidecar.stats.hold.history import BASELINE, DENSE, WHOLE, History, Layout
from holdlight_sidecar.stats.hold.look import Course, Look
from holdlight_sidecar.stats.hold.paired import score_interval
from holdlight_sidecar.stats.hold.planner import Planner
from holdlight_sidecar.stats.hold.stop import Hold, as_held, has_collapsed
from holdlight_sidecar.stats.hold.values import ERROR, Design, Floats, Indices, Judgement, Mask, Read, State

RULE_VERSION = "3"
EARLY = 1 / 50  # the part of each look's allowance that is for its early blocks


class Monitor:
    """One set's evidence. For each checkpoint, in order of step: `plan` until done, `judge`, then `record`.

    The last two take the read as `weighted` returns it.

    `looks` counts reads that were judged and are no longer in the evidence: they spent their allowance.
    """

    def __init__(self, design: Design, looks: int = 0) -> None:
        self.design = design
        self.looks = looks
        self._layout = Layout(design)
        self._history = History.empty(self._layout)
        self._planner = Planner(self._layout)
        self._course = Course()
        # Each group's allowance, scaled by what its looks so far have cost against the schedule.
        self._allowance = design.allowance * group_shares(self._layout.groups)

    @property
    def holding(self) -> bool:
        return self._course.hold is not None

    @property
    def tokens(self) -> Floats:
        """What each case took when it was last sampled."""
        return self._planner.tokens.copy()

    def plan(self, so_far: Read | None = None) -> Indices:
        """The cases to sample next for the current read; none once it is complete."""
        asked = np.zeros(self.design.cases, bool) if so_far is None else so_far.asked
        if self.design.budget >= 1 or not self._history.reads:
            return self._planner.top_up(asked, 1.0)
        routine = self._planner.top_up(asked, self._planner.routine())
        if so_far is None or len(routine) or self.holding or not len(self._planner.top_up(asked, 1.0)):
            return routine
        shortfall = self._look(0, self.weighted(so_far)).shortfall()
        return self._planner.top_up(asked, self._planner.second_look(asked, shortfall, self.looks))

    def weighted(self, sampled: Read) -> Read:
        """The cases that were planned and sampled, with the never-solved ones that they stand for."""
        return self._planner.weighted(sampled)

    def groups(self, sampled: Read) -> list[list[int]]:
        """Which cases those are: each sampled one that stands for others, followed by them."""
        return self._planner.groups(sampled.asked)

    def early_blocks(self) -> list[Indices]:
        """Growing parts of the next read to finish first, for `collapsed`; none if they would save little."""
        if self.holding or not self._history.reads:
            return []
        return self._planner.early_blocks(self.plan(), self.looks)

    def collapsed(self, block: Read) -> bool:
        """Whether an early block alone shows a collapse. If so, the read may end there, and will hold."""
        look = self._look(0, self.weighted(block), EARLY / max(len(self.early_blocks()), 1))
        return look.fall is not None and look.fall.serious and has_collapsed(look.history, look.fall.hold)

    def judge(self, step: int, read: Read) -> Judgement:
        """The verdict on a read. It changes nothing."""
        layout, hold = self._layout, self._course.hold
        shares, asked = layout.shares(read), read.asked & layout.included
        failed = asked & np.isnan(shares)
        facts = Judgement(
            "unresolved",
            "unscorable" if failed.any() else "too_few_cases",
            unscorable=int(np.count_nonzero(failed)) / max(int(np.count_nonzero(asked)), 1),
        )
        if np.array_equal(failed, asked):
            facts = replace(facts, good_steps=self.good_steps())
        else:
            mean, low, high = score_interval(layout, shares)
            facts = replace(facts, score=mean, score_interval=(low, high))
            if self._history.reads:
                return self._look(step, read).judgement(facts, failed)
            facts = replace(facts, reason="baseline", good_steps=() if hold else (step,))
        # A read with no evidence leaves a hold as it was.
        return as_held(replace(facts, reason="not_recovered"), self._history, hold) if hold else facts

    def record(self, step: int, read: Read, state: State, since_step: int | None = None) -> None:
        """Add a read to the evidence with its logged verdict, which is believed and not recomputed."""
        course, look = self._course, self._look(step, read)
        scored = not np.isnan(self._layout.shares(read)).all()
        compared = scored and self._history.reads > 0
        if state != "hold":
            self._lift(self._history.reads)
        elif course.hold is None:
            course.holds.append(self._logged_hold(look, since_step, compared))
        if compared:
            course.gain_shown = course.gain_shown or bool(look.gain_from(course.fresh, look.error))
            course.trend, course.trend_since = look.trend
            left, share = self._schedule()
            self._allowance = self._allowance * (1 - share / left * (look.screen.charge() - 1))
        if scored:
            course.steps.append(step)
            self._history = look.history
            if hold := course.hold:
                stays_down = as_held(Judgement("hold", "fell"), self._history, hold).stays_down
                course.holds[-1] = replace(hold, stays_down=stays_down)
            self._thin()
        self._planner.record(read, self._history.noise)
        self.looks += 1

    def acknowledge(self) -> None:
        """Lift a hold, and take the latest read as the reference."""
        self._course.start = max(self._history.reads - 1, 0)
        self._course.trend = None
        self._lift(self._course.start)

    def good_steps(self) -> tuple[int, ...]:
        """The recorded steps from before any fall, best first."""
        course, history = self._course, self._history
        if not history.reads:
            return ()
        return tuple(course.good_steps(history, course.hold, course.reference(history, course.hold)))

    def worth_keeping(self, steps_on_disk: Iterable[int]) -> tuple[int, ...]:
        """The few recorded checkpoints that a later hold may name as good, most needed first."""
        course, reads = self._course, self._history.reads
        if not reads:
            return ()
        places = {step: bisect_left(course.steps, step) for step in steps_on_disk}
        places = {step: p for step, p in places.items() if p < reads and course.steps[p] == step}
        good = [places[step] for step in self.good_steps() if step in places]
        if course.hold:
            kept = curve.spread_by_age(good[:2], good, reads)
        else:
            # A slide is dated from the reference at the earliest, so this one outlasts any.
            first, last = course.reference(self._history, None)
            safe = [p for p in good if p <= first][:1] or sorted(p for p in good if p < last)[:1]
            newest = sorted(places.values())[-1:]
            kept = curve.spread_by_age(good[:1] + safe + newest, list(places.values()), reads)
        return tuple(course.steps[position] for position in kept)

    def _schedule(self) -> tuple[float, float]:
        """The part of the allowance that the schedule has left before this look, and this look's part."""
        number, planned = max(self.looks, 1), self.design.planned_reads
        left = unspent(number - 1, planned)
        return left, left - unspent(number, planned)

    def _look(self, step: int, read: Read, part: float = 1 - EARLY) -> Look:
        history = self._history.with_read(self._layout.shares(read), read.asked)
        _, share = self._schedule()
        return Look(self._history, history, self._course, step, self._allowance * share * part, ERROR * share)

    def _logged_hold(self, look: Look, since_step: int | None, compared: bool) -> Hold:
        """The log says when a fall began. Its group and the earliest it may have begun are found again."""
        course, past = self._course, self._history
        if not past.reads:
            return Hold(since_step, 1, 1, 0, WHOLE, BASELINE)
        fall = look.fall if compared else None
        found = fall.hold if fall else look.hold_from(past.reads, past.reads, WHOLE)
        if since_step is None:
            return found
        since = max(past.kept_before(bisect_left(course.steps, since_step)), course.start + 1)
        return replace(look.hold_from(since, min(found.earliest, since), found.group), since_step=since_step)

    def _lift(self, position: int) -> None:
        if hold := self._course.hold:
            self._course.holds[-1] = replace(hold, ended=position)

    def _thin(self) -> None:
        history, course = self._history, self._course
        if history.reads <= DENSE or history.reads % (DENSE // 4):
            return
        # The best window among the ageing reads outlives its neighbours, so that a brief peak is not lost.
        pinned = {*BASELINE, course.start, course.start + 1}
        pinned.update(curve.best_window(history, course.start, history.reads - DENSE // 2, WHOLE))
        for hold in course.holds[-1:]:
            pinned.update([hold.since, hold.earliest, *hold.reference])
        self._history = history.thinned(pinned)


def backtest(
    design: Design,
    steps: Iterable[int],
    scores: Floats,
    present: Mask | None = None,
    tokens: Floats | None = None,
) -> Iterator[tuple[Read, Judgement]]:
    """The live loop over recorded scores, a row for each checkpoint. The rule sees only what it asks for.

    `present` marks the cells that were recorded. A case joins the set at the first of them.
    """
    monitor, joined = Monitor(design), np.full(design.cases, present is None)
    for number, (step, row) in enumerate(zip(steps, scores, strict=True)):
        costs = None if tokens is None else tokens[number]
        read = Read(np.zeros(design.cases, bool), np.full(design.cases, np.nan), costs)
        while len(cases := monitor.plan(read)):
            read.asked[cases], read.scores[cases] = True, row[cases]
        read = monitor.weighted(read)
        if present is not None:
            joined |= present[number]
            read = replace(read, asked=read.asked & joined)
        judgement = monitor.judge(step, read)
        monitor.record(step, read, judgement.state, judgement.since_step)
        yield read, judgement
