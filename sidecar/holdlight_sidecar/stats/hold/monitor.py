"""One run's evidence, and the verdict on its next read."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from holdlight_sidecar.stats.hold.values import (
    Design,
    Difference,
    Floats,
    Indices,
    Judgement,
    Read,
    Reference,
    State,
)

RULE_VERSION = "0"


class Monitor:
    def __init__(self, design: Design, *, looks: int = 0, holding: bool = False) -> None:
        self.design = design
        self.looks = looks
        self.holding = holding
        self._reads: dict[int, Floats] = {}
        self._since: int | None = None
        self._start = -1
        self._kept = np.ones(design.cases, bool)

    def plan(self, so_far: Read | None = None) -> Indices:
        """The cases to sample next for the current read; none once it is complete."""
        return np.flatnonzero(self._kept if so_far is None else self._kept & ~so_far.asked)

    def judge(self, step: int, read: Read) -> Judgement:
        """The verdict on a read. Changes nothing."""
        reference = self.reference()
        scored = ~np.isnan(read.scores) & self._kept
        if not scored.any():
            return Judgement("hold" if self.holding else "unresolved", "unscorable", unscorable=1.0)
        score = float(read.scores[scored].mean())
        if reference is None:
            return Judgement("hold" if self.holding else "unresolved", "baseline", score, good_steps=(step,))
        change = (read.scores - reference.scores)[scored & ~np.isnan(reference.scores)]
        delta, error = float(change.mean()), float(change.std() / np.sqrt(len(change)))
        worse = -delta if self.design.higher_is_better else delta
        clear = worse + 2 * error < self.design.tolerance * (self.design.high - self.design.low)
        hold = not clear and (self.holding or worse > 3.3 * error)
        since = (self._since or step) if hold else None
        return Judgement(
            "hold" if hold else "clear" if clear else "unresolved",
            "fell" if hold else "within_tolerance" if clear else "too_few_cases",
            score,
            reference=float(np.nanmean(reference.scores)),
            reference_steps=reference.steps,
            versus_reference=Difference(delta, delta - 2 * error, delta + 2 * error, len(change)),
            since_step=since,
            good_steps=tuple(s for s in reversed([*self._reads, step]) if since is None or s < since),
        )

    def record(self, step: int, read: Read, state: State, since_step: int | None = None) -> None:
        """Fold in a read with its logged verdict."""
        self._reads[step] = read.scores
        self.looks += 1
        self.holding, self._since = state == "hold", since_step

    def exclude(self, indices: ArrayLike) -> None:
        """Leave these cases out of the evidence, past reads included."""
        self._kept[np.asarray(indices, np.intp)] = False

    def acknowledge(self) -> None:
        """Lift a hold, and take the present level as the reference."""
        self.holding, self._since, self._start = False, None, max(self._reads, default=-1)

    def rewind(self, step: int) -> None:
        """Start a new attempt from `step`. Later reads, and a hold that they caused, leave the evidence."""
        self._reads = {s: scores for s, scores in self._reads.items() if s <= step}
        if self._since is not None and self._since > step:
            self.holding, self._since = False, None

    def worth_keeping(self, steps_on_disk: Iterable[int]) -> tuple[int, ...]:
        """The few checkpoints that a later hold may name as good, most needed first."""
        return tuple(sorted((s for s in steps_on_disk if self._since is None or s < self._since))[::-1][:6])

    def reference(self, read: Read | None = None) -> Reference | None:
        """What `judge` would compare `read` with; with no read, what the latest one was compared with."""
        steps = [s for s in self._reads if s >= self._start and (self._since is None or s < self._since)]
        if not steps:
            return None
        best = max(steps, key=lambda s: np.nanmean(self._reads[s]) * (self.design.higher_is_better - 0.5))
        return Reference(self._reads[best], (best, best))
