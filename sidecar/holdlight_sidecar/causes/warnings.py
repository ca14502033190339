"""Warnings: a few conditions of the training rollouts that are bad in any run.

Ingest counts their signs in each upload, and the counts are logged with it. A run's `Detector` is a fold
over those counts, so a restart comes to the same warnings without reading any text.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from holdlight.v1.events_pb2 import RolloutSigns, RolloutsLogged
from holdlight.v1.trainer_pb2 import RolloutWarning
from holdlight_sidecar.causes.replies import ends_mid_sentence, is_looping, read_reply
from holdlight_sidecar.causes.rewards import named_outcome
from holdlight_sidecar.text import printable

# How much of one upload is looked at. It keeps the cost to ingest small, whatever the upload's size.
MAX_ROWS, MAX_GROUPS, MAX_TEXTS, MAX_CHARACTERS = 1024, 16, 16, 64_000
# A recent level is a mean over about this many groups, and over at least three steps.
RECENT_GROUPS = 32
_STEPS = 3
# The share of their size by which a run's first weights must differ from the starting model's.
FAR_FROM_START = 0.05
# For each warning that is about a share: the counts of its part, of its whole, and of the groups behind them.
_SHARES = {
    "repetition": ("looping", "texts", "groups"),
    "truncation": ("cut_off", "texts", "groups"),
    "no_signal": ("flat_groups", "rewarded_groups", "rewarded_groups"),
    "overturn": ("overturned_groups", "mixed_groups", "mixed_groups"),
}
_SIGN_COUNTS = sorted({name for names in _SHARES.values() for name in names})
_REWARD_SUMS = ("rewarded", "reward_sum", "reward_square_sum")


def count_signs(
    prompts: Sequence[str],
    completions: Sequence[str],
    rewards: Sequence[float],
    parts: Mapping[str, Sequence[float]],
) -> RolloutSigns:
    """The signs in some of one upload's rollouts. `rewards` has NaN for none, and the texts may be empty."""
    rows = defaultdict(list)
    for row, prompt in enumerate(prompts[:MAX_ROWS]):
        rows[prompt].append(row)
    groups = list(rows.values())
    groups = groups[:: len(groups) // MAX_GROUPS + 1]
    signs = RolloutSigns(groups=len(groups))
    _count_in_text(signs, completions, groups)

    outcome = named_outcome(parts)
    leads: Counter[str] = Counter()
    for group in groups:
        rewarded = [row for row in group[:32] if math.isfinite(rewards[row])]
        if len(rewarded) < 2:
            continue
        signs.rewarded_groups += 1
        if len({rewards[row] for row in rewarded}) == 1:
            signs.flat_groups += 1
        if outcome and len(parts) > 1:
            _count_overturned(signs, rewarded, rewards, parts, outcome, leads)
    if leads:
        signs.overturning_part = leads.most_common(1)[0][0][:200]
    return signs


def _count_in_text(signs: RolloutSigns, completions: Sequence[str], groups: Sequence[Sequence[int]]) -> None:
    each = min(4, MAX_TEXTS // max(1, len(groups)))
    texts, left = [], MAX_CHARACTERS
    for row in (row for group in groups for row in group[:each]):
        texts.append(read_reply(completions[row]).text)
        if (left := left - len(completions[row])) < 0:
            break
    signs.texts, signs.looping = len(texts), sum(map(is_looping, texts))
    long = 0.6 * max(map(len, texts), default=0)
    endings = {text[-12:] for text in texts if len(text) >= long and ends_mid_sentence(text)}
    # An ending that is shared, or a last line such as "Answer: B", is a habit and not a cut.
    signs.cut_off = sum(":" not in ending and "\n" not in ending for ending in endings)


def _count_overturned(
    signs: RolloutSigns,
    group: Sequence[int],
    rewards: Sequence[float],
    parts: Mapping[str, Sequence[float]],
    outcome: str,
    leads: Counter[str],
) -> None:
    """Counts a group whose best rollout is wrong although another is right."""
    right = parts[outcome]
    best, rightest = max(group, key=rewards.__getitem__), max(group, key=right.__getitem__)
    if min(right[row] for row in group) < right[rightest]:
        signs.mixed_groups += 1
        best_right = max(rewards[row] for row in group if right[row] == right[rightest])
        if rewards[best] > best_right:
            signs.overturned_groups += 1
            leads.update(name for name, values in parts.items() if values[best] > values[rightest])


@dataclass(slots=True)
class _Mean:
    """A mean that forgets, weighted by groups, since the prompt is the unit of evidence."""

    memory: float
    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float, groups: float) -> None:
        groups = min(groups, self.memory / _STEPS)
        self.weight = min(self.memory, self.weight + groups)
        self.value += (value - self.value) * groups / self.weight

    @property
    def is_known(self) -> bool:
        return self.weight > 0.999 * self.memory


@dataclass(slots=True)
class _Condition:
    """One warning's measure: its level of late, and the lowest that it has sustained."""

    recent: _Mean
    sustained: _Mean = field(default_factory=lambda: _Mean(2 * RECENT_GROUPS))
    lowest: float = math.inf
    since_step: int | None = None
    """The first step after which the level has stayed out of the ordinary."""

    def add(self, value: float, groups: float) -> None:
        self.recent.add(value, groups)
        self.sustained.add(value, groups)
        if self.recent.is_known and (self.sustained.is_known or self.lowest == math.inf):
            self.lowest = min(self.lowest, self.sustained.value)


class Detector:
    """The warnings that one run's rollouts call for. A step is judged once a later one begins."""

    def __init__(self) -> None:
        self.warnings: dict[str, RolloutWarning] = {}
        memories = dict.fromkeys(("repetition", "truncation", "reward_collapse"), RECENT_GROUPS)
        memories |= {"no_signal": 3 * RECENT_GROUPS // 2, "overturn": RECENT_GROUPS // 2}
        self._conditions = {kind: _Condition(_Mean(memory)) for kind, memory in memories.items()}
        self._variance = _Mean(2 * RECENT_GROUPS)
        self._lowest_reward = math.inf
        self._step, self._sums, self._part = -1, defaultdict[str, float](float), ""

    def add(self, step: int, batch: RolloutsLogged) -> None:
        if not batch.HasField("signs"):  # It was logged by a release without warnings.
            return
        if step > self._step:
            self._judge_step()
            self._step, self._sums = step, defaultdict(float)
        self._part = batch.signs.overturning_part or self._part
        for message, names in ((batch, _REWARD_SUMS), (batch.signs, _SIGN_COUNTS)):
            for name in names:
                self._sums[name] += getattr(message, name)
        if batch.rewarded:
            self._lowest_reward = min(self._lowest_reward, batch.signs.lowest_reward)

    def note_first_weights(self, step: int, distance: float) -> None:
        """This is no proof of another starting model, since a run that diverges moves as far."""
        if distance > FAR_FROM_START:
            text = (
                f"The weights of step {step} differ from the sidecar's model by {distance:.0%} of their size."
                " If this run starts from another model, its baseline is wrong: pass model= to connect."
            )
            warning = RolloutWarning(kind="other_model", text=text, since_step=step)
            self.warnings.setdefault(warning.kind, warning)

    def rewind(self, step: int) -> None:
        """A resume from before a condition began ends it."""
        self._step, self._sums = step, defaultdict(float)
        for kind, condition in self._conditions.items():
            if condition.since_step is not None and condition.since_step > step:
                condition.recent.weight, condition.since_step = 0, None
                self.warnings.pop(kind, None)

    def _judge_step(self) -> None:
        sums = self._sums
        for kind, (count, total, units) in _SHARES.items():
            if sums[total]:
                self._conditions[kind].add(sums[count] / sums[total], min(sums[units], sums[total]))
                self._decide(kind)
        if rewarded := sums["rewarded"]:
            mean, groups = sums["reward_sum"] / rewarded, sums["groups"] or rewarded / 8
            collapse = self._conditions["reward_collapse"]
            collapse.add(-mean, groups)
            around = -collapse.recent.value
            self._variance.add(sums["reward_square_sum"] / rewarded - 2 * mean * around + around**2, groups)
            self._decide("reward_collapse")

    def _decide(self, kind: str) -> None:
        """A warning begins at one level and ends at a lower one, so that it does not flicker."""
        condition = self._conditions[kind]
        level, (begins, ends) = condition.recent.value, self._limits(kind, condition.lowest)
        if level < ends:
            condition.since_step = None
            self.warnings.pop(kind, None)
            return
        if condition.since_step is None:
            condition.since_step = self._step
        if level >= begins and condition.recent.is_known and kind not in self.warnings:
            text = f"Since step {condition.since_step}, {self._words(kind, level, condition.lowest)}."
            self.warnings[kind] = RolloutWarning(kind=kind, text=text, since_step=condition.since_step)

    def _limits(self, kind: str, lowest: float) -> tuple[float, float]:
        match kind:
            case "repetition":
                return min(0.5, lowest + 0.25), min(0.25, lowest + 0.1)
            case "truncation":
                return lowest + 0.3, lowest + 0.15
            case "no_signal":
                return 0.95, 0.8
            case "overturn":
                return 0.35, 0.15
        if lowest == math.inf:
            return lowest, lowest
        # Most of the way to the lowest reward there is, unless a rare penalty puts that out of reach.
        best, spread = -lowest, math.sqrt(max(0.0, self._variance.value))
        fall = min(0.7 * (best - self._lowest_reward), max(1.5 * spread, 0.5 * abs(best)))
        fall = max(fall, 0.75 * spread, 1e-9 * (1 + abs(best)))
        return lowest + fall, lowest + fall / 2

    def _words(self, kind: str, level: float, lowest: float) -> str:
        match kind:
            case "repetition":
                return f"completions have been repeating one passage over and over: {level:.0%} of late"
            case "truncation":
                figures = f"{level:.0%} of late, up from {lowest:.0%}"
                return f"more long completions have stopped in mid-sentence, as if truncated: {figures}"
            case "no_signal":
                return f"nearly all groups have had equal rewards, which teach nothing: {level:.0%} of late"
            case "overturn":
                part = f", mostly through “{printable(self._part)}”" if self._part else ""
                figures = f"of late, in {level:.0%} of the groups that also have a right one"
                return f"the reward has been putting a wrong answer first{part}: {figures}"
        return f"the mean reward has collapsed, from {-lowest:.3g} to {-level:.3g}"
