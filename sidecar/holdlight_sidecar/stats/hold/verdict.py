"""The verdict on the latest read of a history."""

from dataclasses import replace
from functools import cached_property

from holdlight_sidecar.stats.hold import levels, settling
from holdlight_sidecar.stats.hold.course import Course, Hold
from holdlight_sidecar.stats.hold.falls import Fall, Screen, recovered_from
from holdlight_sidecar.stats.hold.gain import BASELINE, above_baseline
from holdlight_sidecar.stats.hold.history import History, Window
from holdlight_sidecar.stats.hold.layout import WHOLE
from holdlight_sidecar.stats.hold.paired import TAIL, Paired, compare
from holdlight_sidecar.stats.hold.values import (
    Difference,
    Gain,
    Judgement,
    Mask,
    Reason,
    SliceDifference,
    State,
)
from holdlight_sidecar.stats.hold.windows import SUSTAINED, family


class Verdict:
    """`past` and `course` end before the read and `history` ends with it. `error` is this look's to spend."""

    def __init__(self, past: History, history: History, course: Course, step: int, error: float) -> None:
        self.past, self.history, self.course, self.step, self.error = past, history, course, step, error
        self.layout = history.layout
        self.tolerance = self.layout.design.tolerance
        self.latest = past.reads, history.reads

    def screen(self, fresh: int = 0) -> Screen:
        comparisons = family(self.history.positions, self.course.start, max(self.course.fresh, fresh))
        return Screen(self.history, comparisons, self.error)

    @cached_property
    def fall(self) -> Fall | None:
        return self.screen().fall(self.tolerance)

    def new_hold(self) -> Hold | None:
        if self.fall is None or not self.fall.serious:
            return None
        since, earliest = self._onset(self.fall)
        step = self.course.steps[since] if since < self.past.reads else self.step
        return Hold(step, since, earliest, self.fall.group)

    def reference(self, hold: Hold | None, group: int = WHOLE) -> Window:
        end = hold.since if hold and hold.since else self.past.reads
        return levels.best_window(self.past, self.course.start, end, group, self.error)

    def judgement(self, facts: Judgement, failed: Mask) -> Judgement:
        """`facts` carries the read's own score; `failed` marks its unscorable cases."""
        hidden = self._hidden_drop(failed, facts.unscorable)
        hold = self.course.hold or self.new_hold()
        if hold and hold is self.course.hold and self._lifts(hold, hidden * self._focus(failed, hold.group)):
            hold = None
        reference = self.reference(hold)
        paired = compare(self.history, reference, self.latest)
        state, reason = self._state(hold, reference, paired, hidden)
        facts = replace(
            facts,
            state=state,
            reason=reason,
            reference=self.layout.score(self.past.level(reference, WHOLE)[0]),
            reference_steps=self.course.span(reference),
            versus_reference=self._difference(paired),
            versus_baseline=self._difference(compare(self.history, BASELINE, self.latest)),
            gain=self._gain(hold),
            slice=None,
            slices=self._slices(hold, reference),
            resolvable=self.layout.span * settling.resolvable(paired, self.tolerance) if paired else None,
            good_steps=(self.step,) * (state == "clear") + self.good_steps(hold, reference),
        )
        if gain := facts.versus_baseline:
            above = gain.low > 0 if self.layout.design.higher_is_better else gain.high < 0
            facts = replace(facts, gain_pending=above and facts.gain != "shown")
        if hold:
            return self._with_hold(facts, hold, reference)
        if paired and reason in ("too_few_cases", "possible_fall"):
            cases, samples = settling.remedies(paired, self.history.noise, self.tolerance, self.error)
            return replace(facts, cases_needed=cases, samples_needed=samples)
        return facts

    def good_steps(self, hold: Hold | None, reference: Window) -> tuple[int, ...]:
        end, group = self.past.reads, WHOLE
        if hold:
            end, group = hold.earliest or reference[1], hold.group
            reference = reference if group == WHOLE else self.reference(hold, group)
        stretches = levels.good_reads(self.past, reference, end, group, self.tolerance)
        return tuple(self.course.unheld_steps(stretches or [(reference[0], reference[0] + 1)]))

    def _state(
        self, hold: Hold | None, reference: Window, paired: Paired | None, hidden: float
    ) -> tuple[State, Reason]:
        if hold and hold is self.course.hold:
            return "hold", "not_recovered"
        if hold:
            return "hold", "fell" if hold.group == WHOLE else "slice_fell"
        if paired is None:
            return "unresolved", "unscorable" if hidden else "too_few_cases"
        if self.past.level(reference, WHOLE)[0] < self.tolerance:
            return "unresolved", "at_floor"
        most = paired.worst_drop(self.tolerance) + levels.lag(self.past, reference, WHOLE)
        if most + hidden < self.tolerance:
            return "clear", "within_tolerance"
        if most < self.tolerance or hidden >= self.tolerance / 2:
            return "unresolved", "unscorable"
        return "unresolved", "possible_fall" if paired.drop >= self.tolerance else "too_few_cases"

    def _hidden_drop(self, failed: Mask, share: float) -> float:
        """The further drop if the unscorable cases beyond the run's usual share had all scored worst."""
        excess = share - self.past.usual_unscorable
        if excess <= 1e-9:
            return 0.0
        count, total, _ = self.past.window(self.past.last(SUSTAINED))[:, failed].sum(axis=1).tolist()
        return excess * (total / count if count else 1.0)

    def _focus(self, failed: Mask, group: int) -> float:
        """How many times more often a group's cases were unscorable than the whole set's."""
        rates = self.layout.by_group(failed.astype(float)) / self.history.known.clip(min=1)
        return float(rates[group] / rates[WHOLE]) if rates[WHOLE] else 1.0

    def _lifts(self, hold: Hold, hidden: float) -> bool:
        if hold.since_step is not None and self.step < hold.since_step:
            return False  # a checkpoint from before the fall, read again under a new protocol
        since = hold.since or (self.history.reads + 1) // 2
        reference, room = self.reference(hold, hold.group), self.tolerance - hidden
        if room <= self.tolerance / 2:
            return False
        start = recovered_from(self.history, reference, since, hold.group, self.error, room)
        if start is None:
            return False
        fall = self.screen(start).fall(self.tolerance)
        return fall is None or not fall.serious

    def _onset(self, fall: Fall) -> tuple[int, int]:
        before = levels.best_window(self.past, self.course.start, fall.recent, fall.group, self.error)
        return levels.onset(self.history, before[0], fall.group, fall.noise)

    def _gain(self, hold: Hold | None) -> Gain:
        first, fell = self.course.fresh, hold is not None or bool(self.course.holds)
        if hold:
            first = max(first, hold.since or self.past.reads)
        elif self.course.hold:
            first = self.past.reads
        elif self.fall and self.fall.group == WHOLE:
            first, fell = max(first, self._onset(self.fall)[0]), True
        shown_before = self.course.gain_shown is not None
        # A gain once shown has paid for the repeated looks, until the run falls.
        if above_baseline(self.history, first, 2 * TAIL if shown_before and not fell else self.error):
            return "shown"
        return "lost" if shown_before and fell else "not_shown"

    def _slices(self, hold: Hold | None, reference: Window) -> tuple[SliceDifference, ...]:
        found = []
        for group, name in enumerate(self.layout.slice_names, 1):
            window = self.reference(hold, group) if hold and hold.group == group else reference
            paired = compare(self.history, window, self.latest, group)
            if paired and (difference := self._difference(paired)):
                level = self.layout.score(self.history.level(self.latest, group)[0])
                found.append((-paired.drop, name, SliceDifference(name, difference, level)))
        return tuple(each for _, _, each in sorted(found))

    def _with_hold(self, facts: Judgement, hold: Hold, reference: Window) -> Judgement:
        if hold.group != WHOLE:
            reference = self.reference(hold, hold.group)
        fallen = self.history.kept_before(hold.since or self.past.reads), self.history.reads
        was, now = (
            self.history.level(reference, hold.group)[0],
            self.history.level(self.latest, hold.group)[0],
        )
        waiting = (self.layout.design.patience or 6) - (fallen[1] - fallen[0])
        stop = waiting <= 0 or self.layout.design.patience == 1 or was - now >= 0.2 or now <= was / 4
        return replace(
            facts,
            stop=stop,
            reads_until_stop=None if stop else waiting,
            since_step=hold.since_step,
            fall=self._difference(compare(self.history, reference, fallen, hold.group)),
            slice=None if hold.group == WHOLE else self.layout.slice_names[hold.group - 1],
        )

    def _difference(self, paired: Paired | None) -> Difference | None:
        if paired is None:
            return None
        # From the floor nothing can fall, but unseen cases can rise by the whole range.
        shown = paired if paired.height else replace(paired, height=1.0)
        return self.layout.difference(paired.drop, shown.interval(self.tolerance), paired.cases)
