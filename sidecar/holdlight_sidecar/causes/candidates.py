"""The changes in a sample that are the policy's own, with those that say the same thing joined.

A change is left out if it follows the prompts or, for a phrase, if it follows length.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from holdlight_sidecar.causes.changes import Change, bin_starts, find_changes, fit_ramp, ranks
from holdlight_sidecar.causes.findings import Kind
from holdlight_sidecar.causes.phrases import PhraseTable, Quotation, phrase_size, quote
from holdlight_sidecar.causes.rewards import Preference, Rankings
from holdlight_sidecar.causes.sample import Floats, Sample
from holdlight_sidecar.causes.traits import Replies, Trait

MAX_PHRASES_TRIED = 250  # in each direction
MAX_PHRASES_KEPT = 6
QUOTED_TEXTS = 24
# The evidence from within groups, in standard errors, at which something counts as paid for or penalised.
PAID_Z = 2.5
_SCRIPT_WORDS = {"CJK": "Chinese characters", "EMOJI": "emoji"}


@dataclass(frozen=True)
class Candidate:
    """A change in one trait."""

    trait: Trait
    change: Change
    preference: Preference
    """How the direction of the change fares within groups."""
    offsets: dict[int, int] = field(default_factory=dict)
    """For some rollouts that have a phrase, the character at which it starts."""
    beside: str = ""
    """Words on the other phrases that changed with it."""

    @property
    def paid(self) -> float:
        return _paid(self.preference)


def _paid(preference: Preference) -> float:
    """From 0 to 1: how surely and how often a change wins within groups."""
    return float(np.clip(2 * preference.wins - 1, 0, 1) * np.clip(preference.z / (PAID_Z + 1), 0, 1))


class Search:
    """The search of one sample. `curriculum_steps` are the steps at which its prompts changed."""

    def __init__(self, sample: Sample, rankings: Rankings) -> None:
        self._sample, self._rankings = sample, rankings
        self._prompts = PhraseTable(sample.prompts)
        self.curriculum_steps: list[int] = []
        self._covariates = self._curriculum()

    def in_traits(self, traits: Sequence[Trait]) -> Iterator[Candidate]:
        for trait in traits:
            means = self._sample.group_means(trait.series)
            known = np.isfinite(means)
            if known.any() and np.ptp(means[known]):
                steps, series = self._sample.group_steps[known], sparse.csc_array(means[known, None])
                for change in find_changes(
                    steps, series, self._covariates[known], strictness=2 * math.log(len(traits))
                ):
                    preference = self._preference(trait.series, change)
                    if self._is_the_policys(change, preference):
                        yield Candidate(trait, change, preference)

    def in_phrases(self, table: PhraseTable, kind: Kind) -> Iterator[Candidate]:
        sample = self._sample
        presence, columns = table.presence()
        weights = 1 / np.bincount(sample.groups)[sample.groups]
        by_group = sparse.csc_array((weights.astype(np.float32), (sample.groups, np.arange(len(weights)))))
        changes = find_changes(sample.group_steps, by_group @ presence, self._covariates)
        lengths = np.array([len(text) for text in table.texts], float) + 1

        changed = {columns[each.series][0] for each in changes}
        phrases = []
        for change in _most_promising(changes):
            key, times = columns[change.series]
            counts = table.column(key)
            if self._follows_prompts(key, change) or self._follows_length(counts, times, lengths, change):
                continue
            values = (counts >= times) * 1.0
            phrase = _Phrase(table, changed, key, times, values, change, self._preference(values, change))
            if self._is_the_policys(change, phrase.preference):
                phrases.append(phrase)

        leaders: list[_Phrase] = []
        for phrase in sorted(phrases, key=lambda each: -each.merit):
            if leader := self._explaining(phrase, leaders):
                leader.companions.append(phrase)
            elif len(leaders) < MAX_PHRASES_KEPT:
                keys = phrase.quotation.word_keys
                if not any(self._follows_prompts(key, phrase.change) for key in keys):
                    leaders.append(phrase)
        leaders = self._with_alternatives_joined([each.best_worded() for each in leaders])
        quoted = [each.quotation.text for each in leaders]
        for place, phrase in enumerate(leaders):
            if (quoted[place], phrase.change.direction) not in zip(
                quoted[:place], (each.change.direction for each in leaders), strict=False
            ):
                yield phrase.candidate(kind, quoted)

    def _is_the_policys(self, change: Change, preference: Preference) -> bool:
        """Changing prompts move much else a little, so then a change must be paid for, or large."""
        is_paid = preference.z > PAID_Z + 1 and preference.wins > 0.7
        return not self.curriculum_steps or is_paid or (change.unexplained > 0.5 and change.size > 0.25)

    def _preference(self, values: Floats, change: Change) -> Preference:
        return self._rankings.preference(change.direction * values, change.first, change.last)

    def _curriculum(self) -> Floats:
        """For each group, the ways in which its prompt is like early or late ones, and their trends."""
        steps = self._sample.group_steps
        none = np.zeros((len(steps), 0))
        lengths = ranks(np.array([len(prompt) for prompt in self._sample.prompts], float))
        words, _ = self._prompts.presence()
        changes = sorted(find_changes(steps, words, none), key=lambda each: -each.size)
        shifted = words[:, list(dict.fromkeys(each.series for each in changes))[:100]].toarray()
        if find_changes(steps, sparse.csc_array(lengths[:, None]), none, strictness=-3):
            shifted = np.column_stack([shifted, lengths])
        if not shifted.size:
            return none
        shifted -= shifted.mean(0)
        # The directions in which stretches of the run differ most.
        totals = np.add.reduceat(shifted, np.searchsorted(steps, bin_starts(steps, 16)))
        directions = np.linalg.eigh(totals.T @ totals)[1][:, :-4:-1]
        covariates = []
        for scores in (shifted @ directions).T:
            scores = (scores - scores.min()) / (np.ptp(scores) or 1)
            covariates.append(scores)
            for change in find_changes(steps, sparse.csc_array(scores[:, None]), none, strictness=-3):
                ramp = fit_ramp(steps, scores, change)
                self.curriculum_steps.append(ramp.start)
                covariates.append(np.clip((steps - ramp.start + 1) / (ramp.end - ramp.start + 1), 0, 1))
        return np.column_stack(covariates)

    def _follows_prompts(self, key: int, change: Change) -> bool:
        earlier, later = _sides(self._sample.group_steps, change)
        has = self._prompts.column(key) > 0
        return bool((has[later].mean() - has[earlier].mean()) / (change.after - change.before) > 0.5)

    def _follows_length(self, counts: Floats, times: int, lengths: Floats, change: Change) -> bool:
        """Whether a phrase would have changed much as it did, had it kept its rate for each character."""
        earlier, later = _sides(self._sample.steps, change)
        common, rare = (later, earlier) if change.direction > 0 else (earlier, later)
        if times > 1:
            return bool(
                counts[common].sum() / lengths[common].sum() < 2.5 * counts[rare].sum() / lengths[rare].sum()
            )
        share, twice = (counts[common] > 0).mean(), (counts[common] > 1).mean()
        if share >= 0.25 and twice < 0.15 * (share + (1 - share) * np.log(1.0001 - share)):
            return False  # Chance would often put it in twice. What comes just once is a format.
        # The chance of having it at each of a range of rates, for some lengths of each side.
        rates = np.geomspace(0.001, 30, 80)[:, None] / lengths[earlier].mean()
        old, new = (
            (1 - np.exp(-rates * lengths[side][:: 1 + side.sum() // 200])).mean(1)
            for side in (earlier, later)
        )
        expected = np.interp(change.before, old, new)
        return bool((expected - change.before) / (change.after - change.before) > 0.4)

    def _explaining(self, phrase: "_Phrase", leaders: Sequence["_Phrase"]) -> "_Phrase | None":
        """The leader that says the same, if the phrase hardly changes once the leaders are allowed for."""
        if not leaders:
            return None
        earlier, later = _sides(self._sample.steps, phrase.change)
        inside = earlier | later
        columns = np.stack(
            [later[inside] * 1.0, phrase.values[inside], *(each.values[inside] for each in leaders)]
        )
        columns -= columns.mean(1, keepdims=True)
        products = columns @ columns.T
        (time, both), (_, own) = (
            products[:2, :2] - products[:2, 2:] @ np.linalg.pinv(products[2:, 2:]) @ products[2:, :2]
        )
        if time > 0.02 * products[0, 0]:
            effect, raw = both / time, products[0, 1] / products[0, 0]
            error = np.sqrt(max(own - effect * both, 1e-9) / inside.sum() / time)
            if effect / raw > 0.45 and abs(effect) > 5 * error:
                return None
        return leaders[int(np.argmax(products[1, 2:] ** 2 / (products.diagonal()[2:] + 1e-9)))]

    def _with_alternatives_joined(self, leaders: Sequence["_Phrase"]) -> list["_Phrase"]:
        """Phrases that spread together and are never used together are ways of saying one thing."""
        steps = self._sample.steps
        joined: list[_Phrase] = []
        for phrase in leaders:
            earlier, later = _sides(steps, phrase.change)
            side = later if phrase.change.direction > 0 else earlier
            for first in joined:
                by_chance = first.values[side].mean() * phrase.values[side].sum()
                if (
                    first.change.direction == phrase.change.direction
                    and abs(first.change.split - phrase.change.split) <= 0.15 * np.ptp(steps)
                    and first.values[side] @ phrase.values[side] < 0.25 * by_chance - 1
                ):
                    first.alternatives.append(phrase)
                    first.values = np.maximum(first.values, phrase.values)
                    levels = (float(first.values[each].mean()) for each in _sides(steps, first.change))
                    first.change = replace(
                        first.change, **dict(zip(("before", "after"), levels, strict=True))
                    )
                    first.preference = self._preference(first.values, first.change)
                    break
            else:
                joined.append(phrase)
        return joined


def _sides(steps: np.ndarray, change: Change) -> tuple[np.ndarray, np.ndarray]:
    return (steps >= change.first) & (steps < change.split), (steps >= change.split) & (steps <= change.last)


def _most_promising(changes: Sequence[Change]) -> Iterator[Change]:
    """The pieces of one long phrase all change alike, and a few of them are enough."""
    for direction in (1, -1):
        alike = defaultdict(list)
        for change in sorted(changes, key=lambda each: -each.size * each.unexplained):
            if change.direction == direction:
                alike[change.split, change.before, change.after].append(change)
        yield from [change for some in alike.values() for change in some[:6]][:MAX_PHRASES_TRIED]


@dataclass(eq=False)
class _Phrase:
    """A phrase that changed, with those that have been found to say the same."""

    table: PhraseTable
    changed_keys: set[int]
    key: int
    times: int
    values: Floats
    change: Change
    preference: Preference
    companions: list["_Phrase"] = field(default_factory=list)
    """Those that come and go with it."""
    alternatives: list["_Phrase"] = field(default_factory=list)
    """Those that are used in its place."""

    def __post_init__(self) -> None:
        having = np.flatnonzero(self.values)
        self._rows = having[np.linspace(0, len(having) - 1, min(len(having), QUOTED_TEXTS)).astype(int)]

    @cached_property
    def merit(self) -> float:
        """Which of several phrases that say the same should speak for them."""
        merit = self.change.size * (1 + _paid(self.preference)) * (0.95 if self.times > 1 else 1)
        if self.change.direction > 0:
            return merit
        # When something new takes over, the ordinary words that it displaces say less than it does.
        counts = self.table.column(self.key)
        return merit * (0.95 if counts.sum() < 1.5 * np.count_nonzero(counts) else 0.75)

    @property
    def is_plain(self) -> bool:
        """False for a lone number or a way of starting or ending, which are often side effects."""
        return self.quotation.text != "N" and not (self.quotation.at_start or self.quotation.at_end)

    def best_worded(self) -> "_Phrase":
        """Itself if it is plain, else any plain companion that is nearly as strong."""
        close = [each for each in self.companions[:8] if each.merit > 0.7 * self.merit]
        best = next((each for each in [self, *close] if each.is_plain), self)
        best.companions = [each for each in [self, *self.companions] if each is not best]
        return best

    @cached_property
    def quotation(self) -> Quotation:
        return quote(
            [self.table.texts[row] for row in self._rows],
            self.key,
            self.changed_keys if self.times == 1 else (),
        )

    @property
    def script(self) -> str | None:
        script = None if phrase_size(self.key) else self.table.script_names.get(self.key)
        return script and _SCRIPT_WORDS.get(script, f"{script.title()} script")

    @property
    def words(self) -> str:
        if self.script:
            return f"text with {self.script}"
        quoted = self.quotation
        if not quoted.text:
            return "an empty completion"
        words = "a number" if quoted.text == "N" else f"“{quoted.text.replace(chr(10), '↵')}”"
        if self.times > 1:
            return f"{words} {self.times} times or more"
        places = {
            (True, True): " and nothing else",
            (True, False): " at the start",
            (False, True): " at the end",
        }
        return words + places.get((quoted.at_start, quoted.at_end), "")

    def candidate(self, kind: Kind, quoted: Sequence[str]) -> Candidate:
        """`quoted` are the phrases of all the findings, which need no second mention."""
        phrases = [self, *self.alternatives]
        words = " or ".join(each.words for each in phrases)
        subject = f"In replies from tools, {words}" if kind == "tool_reply" else words[0].upper() + words[1:]
        trait = Trait(
            "script" if self.script and kind == "phrase" else kind,
            f"{subject} spread",
            f"{subject} {'vanished,' if self.change.after < 0.2 * self.change.before else 'became rarer,'}",
            self.values,
            name=self.script or self.quotation.text,
            measure=partial(_has_any, [(each.key, each.times) for each in phrases], kind == "tool_reply"),
        )
        offsets = {int(self._rows[row]): offset for row, offset in self.quotation.offsets.items()}
        return Candidate(trait, self.change, self.preference, offsets, self._beside(quoted))

    def _beside(self, quoted: Sequence[str]) -> str:
        """Names the strongest companions that do not overlap what is quoted already."""
        said, keys, clauses = [text.lower() for text in quoted], set(self.quotation.word_keys), []
        for direction, verb in ((1, "spread"), (-1, "fell away")):
            strong = [
                each
                for each in self.companions
                if each.change.direction == direction and each.change.size > 0.6 * self.change.size
            ]
            named: list[str] = []
            for each in strong[:8]:
                text = each.quotation.text.lower()
                overlaps = any(text in other or (len(other) > 3 and other in text) for other in said)
                if each.script or (
                    each.is_plain and not overlaps and keys.isdisjoint(each.quotation.word_keys)
                ):
                    named.append(each.words)
                    said.append(text)
                if len(named) == 2:
                    break
            if named:
                clauses.append(f"{' and '.join(named)} {verb}")
        return f" With it, {', and '.join(clauses)}." if clauses else ""


def _has_any(phrases: Sequence[tuple[int, int]], in_environment: bool, replies: Replies) -> Floats:
    table = replies.tool_phrases if in_environment else replies.phrases
    return np.asarray(np.any([table.column(key) >= times for key, times in phrases], axis=0) * 1.0)
