"""One look at a run: the tests that turn its latest read into a judgement."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from math import hypot, inf, sqrt

import numpy as np
from scipy.special import ndtri

from holdlight_sidecar.stats.hold import curve, wobble
from holdlight_sidecar.stats.hold.boundary import Screen, boundary, group_shares
from holdlight_sidecar.stats.hold.history import BASELINE, COUNT, SUM, WHOLE, History, Window
from holdlight_sidecar.stats.hold.paired import TAIL, Z_BOUND, Z_INTERVAL, Z_POWER, Paired, compare, pair
from holdlight_sidecar.stats.hold.stop import Hold, as_held
from holdlight_sidecar.stats.hold.trend import trend
from holdlight_sidecar.stats.hold.values import (
    ERROR,
    Floats,
    Gain,
    Judgement,
    Mask,
    Reason,
    SliceDifference,
    Trend,
)

MOST_TESTED = 96  # bounds a verdict's cost; testing fewer comparisons cannot add a false hold
MOST_GOOD = 256  # steps in one judgement


@dataclass
class Course:
    """What has happened to a run besides its scores."""

    steps: list[int] = field(default_factory=list)  # by position
    holds: list[Hold] = field(default_factory=list)
    start: int = 0  # an acknowledgement made this read the reference, and earlier ones no longer count
    gain_shown: bool = False
    trend: Trend | None = None
    trend_since: int = 0

    @property
    def hold(self) -> Hold | None:
        return self.holds[-1] if self.holds and self.holds[-1].ended is None else None

    @property
    def fresh(self) -> int:
        """No earlier read can raise a hold: those that raised the last one have been answered."""
        return max(self.start, *(hold.ended or 0 for hold in self.holds[-2:]), 0)

    def reference(self, history: History, hold: Hold | None) -> Window:
        """The whole set's best sustained level; during a hold, from before the fall."""
        if hold and hold.group == WHOLE:
            return hold.reference
        return curve.best_window(history, self.start, hold.since if hold else history.reads, WHOLE)

    def good_steps(self, history: History, hold: Hold | None, reference: Window) -> Iterator[int]:
        """The steps from before any fall, best first. The reads of past holds are never good."""
        if hold:
            stretches = curve.good_reads(history, hold.reference, hold.earliest, hold.group)
        else:
            stretches = curve.good_reads(history, reference, history.reads, WHOLE)
        held = {p for past in self.holds if past.ended is not None for p in range(past.since, past.ended)}
        limit = hold.since_step if hold and hold.since_step is not None else inf
        for first, last in stretches or [(reference[0], reference[0] + 1)]:
            positions = range(last - 1, first - 1, -1)
            yield from (self.steps[p] for p in positions if p not in held and self.steps[p] < limit)


@dataclass(frozen=True)
class Fall:
    """Recent reads of a group lie below earlier ones by more than luck allows."""

    hold: Hold  # what it would be as a hold
    serious: bool  # it is more than a wobble, and a drop as large as the tolerance is not ruled out


@dataclass
class Look:
    """A read against the run before it. `past` and `course` end before the read; `history` ends with it."""

    past: History
    history: History
    course: Course
    step: int
    spend: Floats  # for each group, the chance of a false hold that this look may take
    error: float  # the same for a false gain, and for a false recovery

    def __post_init__(self) -> None:
        self.layout = self.history.layout
        self.tolerance = self.layout.design.tolerance
        self.latest = self.past.reads, self.history.reads

    def judgement(self, facts: Judgement, failed: Mask) -> Judgement:
        """`facts` carries the read's own score; `failed` marks its unscorable cases."""
        hidden = self._hidden_drop(failed, facts.unscorable)
        hold = self.course.hold
        if hold is None:
            hold = self.fall.hold if self.fall and self.fall.serious else None
        elif self._recovered(hold, hidden * self._concentration(failed, hold.group)):
            hold = None
        reference = self.course.reference(self.past, hold)
        totals = self.history.window(reference)
        paired = pair(self.layout, totals, self.history.window(self.latest))
        worst = self._worst_drop(paired) if paired and not hold else -inf
        scored = totals[COUNT] > 0
        level = float((totals[SUM, scored] / totals[COUNT, scored]).mean())
        baseline = compare(self.history, BASELINE, self.latest)
        (gain, shown), (direction, since) = self._gain(hold, baseline), self.trend
        if hold and direction != "falling" and since < hold.since:  # it is a trend from before the fall
            direction = None
        facts = replace(
            facts,
            reference=self.layout.score(level),
            reference_steps=(self.course.steps[reference[0]], self.course.steps[reference[1] - 1]),
            versus_reference=paired.difference(self.layout, worst) if paired else None,
            versus_baseline=baseline.difference(self.layout) if baseline else None,
            gain=gain,
            gain_pending=self._is_above(baseline) and gain != "shown",
            sustained_gain=shown.difference(self.layout) if shown else None,
            trend=direction,
            trend_since_step=self.course.steps[since] if direction else None,
            slices=self._slices(hold, reference),
            resolvable=self.layout.span * paired.precision.resolvable(self.tolerance) if paired else None,
            good_steps=tuple(islice(self.course.good_steps(self.past, hold, reference), MOST_GOOD)),
        )
        if hold:
            new: Reason = "fell" if hold.group == WHOLE else "slice_fell"
            fall = compare(self.history, hold.reference, (hold.since, self.history.reads), hold.group)
            facts = replace(facts, fall=fall.difference(self.layout) if fall else None)
            reason: Reason = "not_recovered" if hold is self.course.hold else new
            return as_held(replace(facts, reason=reason), self.history, hold)
        if paired is None:
            return replace(facts, reason="unscorable" if hidden else "too_few_cases")
        if max(level, paired.level - paired.drop) < self.tolerance and hidden < self.tolerance / 2:
            return replace(facts, reason="at_floor")
        if worst + hidden < self.tolerance:
            good = (self.step, *facts.good_steps)
            return replace(facts, state="clear", reason="within_tolerance", good_steps=good)
        if worst < self.tolerance or hidden >= self.tolerance / 2:
            return replace(facts, reason="unscorable")
        return self._unsettled(replace(facts, reason="too_few_cases"), paired, worst)

    @property
    def trend(self) -> tuple[Trend | None, int]:
        """The trend after this read, and the position from which it has held."""
        course = self.course
        direction, since = trend(self.history, course.start, course.trend)
        return direction, course.trend_since if direction == course.trend else since

    @cached_property
    def screen(self) -> Screen:
        return Screen(self.history, self.course.start)

    @cached_property
    def boundaries(self) -> Floats:
        """[group, comparison]. The slices all take the strictest of theirs."""
        look = self.history.reads, self.course.start, self.screen.climbing
        rows = [boundary(*look, float(self.spend[WHOLE]))]
        if slices := self.layout.groups - 1:
            rows += [boundary(*look, float(self.spend[1:].min()))] * slices
        return np.array(rows)

    def shortfall(self) -> float:
        """By how many standard errors the comparison nearest to a hold falls short of one, roughly."""
        drop, error = self.screen.drop, self.screen.error
        serious = (drop > self.tolerance / 2) & (drop + self.boundaries * error > self.tolerance)
        serious &= self.screen.comparisons.recent >= self.course.fresh
        return float((self.boundaries - drop / error).min(where=serious, initial=np.inf))

    @cached_property
    def fall(self) -> Fall | None:
        """The first serious fall that a comparison shows, else any that one shows."""
        history, slight, settled = self.history, dict[int, Fall](), set[int]()
        for group, earlier, recent, needed in islice(self._likeliest(), MOST_TESTED):
            paired = None if group in settled else compare(history, earlier, (recent, history.reads), group)
            if paired is None or (z := paired.z(history.design_effect)) <= needed:
                continue
            is_beyond_wobble = self._is_beyond_wobble(paired.drop, z, needed, earlier, recent, group)
            if is_beyond_wobble or group not in slight:
                noise = max(paired.precision.error**2 * paired.information, history.noise)
                before = curve.best_window(self.past, self.course.start, recent, group)
                hold = self.hold_from(*curve.onset(history, before[0], group, noise), group)
                if is_beyond_wobble and self._is_serious(hold, needed):
                    return Fall(hold, serious=True)
                slight.setdefault(group, Fall(hold, serious=False))
            if is_beyond_wobble:
                settled.add(group)
        return next(iter(slight.values()), None)

    def hold_from(self, since: int, earliest: int, group: int) -> Hold:
        """The hold that this read would raise on a fall that began at a kept position."""
        step = self.course.steps[since] if since < self.past.reads else self.step
        reference = curve.best_window(self.past, self.course.start, since, group)
        return Hold(step, since, earliest, self.past.reads, group, reference)

    def gain_from(self, first: int, error: float) -> Window | None:
        """The last 1, 2, 4, ... reads, from `first` on, if they beat the baseline beyond luck."""
        history, base = self.history, self.history.level(BASELINE)
        windows = curve.recent_windows(history, max(first, 1, history.reads - curve.SUSTAINED))
        promise, best = max(((history.level(w) - base) / sqrt(1 + 1 / (w[1] - w[0])), w) for w in windows)
        rise = compare(history, best, BASELINE) if promise > 0 else None
        return best if rise and self._shows(rise, error / len(windows)) else None

    def _is_beyond_wobble(
        self, drop: float, z: float, needed: float, earlier: Window, recent: int, group: int
    ) -> bool:
        """Whether a drop crosses with the usual wobble added to its error, and is beyond a large one."""
        windows = self.layout.design, earlier, (recent, self.history.reads)
        if drop <= needed * wobble.large_error(*windows):
            return False
        share = group_shares(self.layout.groups)[group] * self.layout.design.allowance / ERROR
        seen = wobble.seen(self.history, self.course.fresh, earlier[1], group)
        error = hypot(drop / z, wobble.usual_error(*windows, share, seen))
        return drop > needed * max(error, wobble.large_error(*windows, seen))

    def _is_above(self, paired: Paired | None) -> bool:
        """Whether the 95% interval of a later window minus an earlier one lies above zero."""
        return paired is not None and -paired.drop > paired.precision.margin(TAIL, self.tolerance)

    def _shows(self, paired: Paired, tail: float) -> bool:
        needed, error = -float(ndtri(tail)), paired.precision.error
        if paired.precision.units > 100 and paired.drop > 3 * needed * error > 0:
            return True  # no refinement of the tail could undo this, and a climbing run is here at every read
        return paired.drop > needed * error / 2 and paired.z(self.history.design_effect) > needed

    def _likeliest(self) -> Iterator[tuple[int, Window, int, float]]:
        """The comparisons worth the case-by-case test: the whole set's first, and the likeliest first."""
        history, screen, found = self.history, self.screen, self.screen.comparisons
        # Noise shrinks as a run nears the ceiling, and the screen must not hide a fall there.
        rough = screen.drop / screen.error * sqrt(max(history.noise / history.latest_noise, 1))
        groups, rows = np.nonzero((rough > self.boundaries / 2) & (found.recent >= self.course.fresh))
        order = np.lexsort(((self.boundaries - rough)[groups, rows], groups > WHOLE))
        if self.course.holds and (last := self.course.holds[-1]).reference[0] >= self.course.start:
            # Just after a recovery the windows before it are low, and would hide a relapse.
            for recent, _ in curve.recent_windows(history, self.course.fresh):
                yield last.group, last.reference, recent, float(self.boundaries[last.group].min())
        for group, row in zip(groups[order].tolist(), rows[order].tolist(), strict=True):
            earlier = int(found.first[row]), int(found.last[row])
            yield group, earlier, int(found.recent[row]), float(self.boundaries[group, row])

    def _is_serious(self, hold: Hold, needed: float) -> bool:
        """Whether neither this read nor all the fallen ones rule out the tolerance."""
        now = compare(self.history, hold.reference, self.latest, hold.group)
        if now is None:
            return False
        # The same bound as for `clear`, since the reference lags behind the top of a climb.
        worst = self._worst_drop(now) if hold.group == WHOLE else now.worst_drop(self.tolerance)
        if worst < self.tolerance:
            return False
        fallen = compare(self.history, hold.reference, (hold.since, self.history.reads), hold.group) or now
        if fallen.drop <= fallen.precision.margin(TAIL, self.tolerance):  # its own interval must show it
            return False
        return max(now.drop, fallen.drop + needed * fallen.precision.error) >= self.tolerance

    def _worst_drop(self, versus_reference: Paired) -> float:
        """The 95% bound on this read's drop from the top, which a climbing run's reference lags behind."""
        worst, latest = versus_reference.worst_drop(self.tolerance), self.history.window(self.latest)
        top = curve.peak(self.past, self.course.start)
        if top and (from_top := compare(self.history, top, self.latest)):
            worst = max(worst, from_top.worst_drop(self.tolerance))
        end = curve.trend_end(self.past, self.course.start)
        line = None if end is None else pair(self.layout, end, latest)
        if line is None or (beyond := line.worst_drop(self.tolerance)) <= worst:
            return worst
        # A line overshoots a climb that has flattened, and the read before does not. That is a second
        # chance to pass, so it is held to a stricter bound.
        if last := compare(self.history, (self.past.reads - 1, self.past.reads), self.latest):
            beyond = min(beyond, last.drop + last.precision.margin(TAIL, self.tolerance))
        return max(worst, beyond)

    def _unsettled(self, facts: Judgement, paired: Paired, worst: float) -> Judgement:
        """Say what would let a read like this one rule out the tolerance, where a larger set would."""
        margin = paired.precision.margin(TAIL, self.tolerance)
        error = max(margin / Z_INTERVAL, (worst - paired.drop) / Z_BOUND)
        wanted = self.tolerance / (Z_BOUND + Z_POWER)
        if paired.drop >= min(self.tolerance, margin):
            facts = replace(facts, reason="possible_fall")
        elif error <= wanted:  # the set would clear a steady run, so take this read's drop at its word
            wanted *= 1 - max(paired.drop, 0) / self.tolerance
        if error <= wanted:
            return facts
        cases, samples = paired.remedies(error / wanted, self.history.noise, self.tolerance)
        return replace(facts, cases_needed=cases, samples_needed=samples)

    def _hidden_drop(self, failed: Mask, share: float) -> float:
        """The further drop if the unscorable cases beyond the run's usual share had all scored worst."""
        past, excess = self.past, share - self.past.usual_unscorable
        if excess <= 1e-9:
            return 0.0
        lately = past.window((max(past.reads - curve.SUSTAINED, 0), past.reads))[:, failed]
        return excess * float(np.where(lately[COUNT], lately[SUM] / np.maximum(lately[COUNT], 1), 1).mean())

    def _concentration(self, failed: Mask, group: int) -> float:
        """How many times more often a group's cases were unscorable than the whole set's."""
        rates = self.layout.by_group(failed) / self.layout.by_group(self.layout.included).clip(min=1)
        return float(rates[group] / rates[WHOLE]) if rates[WHOLE] else 1.0

    def _recovered(self, hold: Hold, hidden: float) -> bool:
        """Lifting asks for more than the absence of a hold, so a score near the boundary does not flap."""
        history, group, room = self.history, hold.group, self.tolerance - hidden
        level = history.level(hold.reference, group)
        if room <= self.tolerance / 2 or level - history.level(self.latest, group) >= room:
            return False
        windows = curve.recent_windows(history, hold.since)
        tail = self.error / (2 * len(windows))
        for recent in windows:
            paired = compare(history, hold.reference, recent, group)
            if paired is None:
                continue
            margin = paired.precision.margin(tail, room)
            if paired.drop + 2 * margin < room:
                return True
            if paired.drop >= min(paired.precision.margin(TAIL, room), room / 2):
                continue
            fallen = history.kept_before(max(hold.since, recent[0] - curve.SUSTAINED)), recent[0]
            rise = compare(history, recent, fallen, group) if hold.since < recent[0] else None
            if paired.drop + margin < room or (rise is not None and self._shows(rise, tail)):
                return True
        return False

    def _gain(self, hold: Hold | None, latest: Paired | None) -> tuple[Gain, Paired | None]:
        """Also returns the reads that show a gain, if this one does not. `latest` is its own gain."""
        first, fell = self.course.fresh, hold is not None or bool(self.course.holds)
        if hold:
            first = max(first, hold.since)
        elif self.course.hold:
            first = self.past.reads
        elif self.fall and self.fall.hold.group == WHOLE:
            first, fell = max(first, self.fall.hold.since), True
        # A gain once shown has paid for the repeated looks, until the run falls.
        window = self.gain_from(first, 2 * TAIL if self.course.gain_shown and not fell else self.error)
        shown = compare(self.history, BASELINE, window) if window else None
        if window and self._is_above(latest):
            return "shown", None
        if shown and latest and self._is_above(shown):
            # Earlier reads cannot vouch for one that has given most of their gain back.
            given_back = latest.drop - shown.drop
            if latest.drop < 0 and given_back < max(-shown.drop / 2, self.tolerance):
                return "shown", shown
        return "lost" if self.course.gain_shown and fell else "not_shown", None

    def _slices(self, hold: Hold | None, reference: Window) -> tuple[SliceDifference, ...]:
        found = []
        for group, name in enumerate(self.layout.slice_names, 1):
            window = hold.reference if hold and hold.group == group else reference
            latest = self.history.window(self.latest, group)
            if paired := pair(self.layout, self.history.window(window, group), latest, group):
                level = self.layout.score(float(latest[SUM].sum() / latest[COUNT].sum()))
                found.append((-paired.drop, SliceDifference(name, paired.difference(self.layout), level)))
        return tuple(each for _, each in sorted(found, key=lambda row: row[0]))
