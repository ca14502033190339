"""The phrases that spread or vanished, less those that follow length. Those that say the same are joined."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from holdlight_sidecar.causes.changes import Change
from holdlight_sidecar.causes.findings import Kind
from holdlight_sidecar.causes.phrases import PhraseTable, Quotation, phrase_size, quote
from holdlight_sidecar.causes.rewards import Preference
from holdlight_sidecar.causes.sample import Floats, Ints
from holdlight_sidecar.causes.search import Candidate, Search
from holdlight_sidecar.causes.traits import Replies, Trait

# Each quarter of a run has its own allowance, or what a run learns at its start would crowd out the rest.
TRIED_A_QUARTER, KEPT_A_QUARTER = 80, 4
QUOTED_TEXTS = 24
_SCRIPT_WORDS = {"CJK": "Chinese characters", "EMOJI": "emoji"}


def phrase_changes(search: Search, table: PhraseTable, kind: Kind) -> Iterator[Candidate]:
    steps = search.sample.steps
    leaders: list[_Phrase] = []
    kept: Counter[int] = Counter()
    for phrase in sorted(_changed_phrases(search, table), key=lambda each: -each.merit):
        if leader := _explaining(phrase, leaders, steps):
            leader.companions.append(phrase)
        elif kept[quarter := _quarter(phrase.change, steps)] < KEPT_A_QUARTER and not any(
            search.follows_prompts(key, phrase.change) for key in phrase.quotation.word_keys
        ):
            leaders.append(phrase)
            kept[quarter] += 1
    distinct: dict[tuple[str, int], _Phrase] = {}
    for phrase in _with_alternatives_joined([each.best_worded() for each in leaders], search):
        distinct.setdefault((phrase.quotation.text.lower(), phrase.change.direction), phrase)
    for phrase in distinct.values():
        yield phrase.candidate(kind, [text for text, _ in distinct])


def _changed_phrases(search: Search, table: PhraseTable) -> Iterator["_Phrase"]:
    """The largest rises and the largest falls that follow neither length nor the prompts."""
    presence, columns = table.presence()
    changes = sorted(search.in_columns(presence), key=lambda each: -each.size * each.unexplained)
    changed_keys = {columns[each.series][0] for each in changes}
    lengths = _Lengths(table, search.sample.steps)

    tried: Counter[tuple[int, int]] = Counter()
    alike: Counter[tuple[int, float, float]] = Counter()
    for change in changes:
        key, times = columns[change.series]
        allowance = change.direction, _quarter(change, search.sample.steps)
        # The pieces of one long phrase all change alike, and a few of them are enough.
        alike[figures := (change.split, change.before, change.after)] += 1
        if tried[allowance] >= TRIED_A_QUARTER or alike[figures] > 12:
            continue
        if lengths.explain(key, times, change) or search.follows_prompts(key, change):
            continue
        tried[allowance] += 1
        values = (table.column(key) >= times).astype(np.float64)
        if search.is_the_policys(change, preference := search.preference(values, change)):
            yield _Phrase(table, changed_keys, key, times, values, change, preference)


def _quarter(change: Change, steps: Ints) -> int:
    return 4 * (change.split - int(steps[0])) // (int(steps[-1] - steps[0]) + 1)


class _Lengths:
    """What the lengths of some texts predict of their phrases."""

    def __init__(self, table: PhraseTable, steps: Ints) -> None:
        self._table, self._steps = table, steps
        self._lengths = np.array([len(text) for text in table.texts], float) + 1
        self._rates = np.geomspace(0.0003, 100, 60)[:, None] / self._lengths.mean()
        self._chances: dict[tuple[int, int], Floats] = {}

    def explain(self, key: int, times: int, change: Change) -> bool:
        """Whether a phrase would have changed much as it did, had it kept its rate for each character."""
        earlier, later = change.sides(self._steps)
        common, rare = (later, earlier) if change.direction > 0 else (earlier, later)
        counts = self._table.column(key)
        if times > 1:
            common_rate, rare_rate = (
                counts[side].sum() / self._lengths[side].sum() for side in (common, rare)
            )
            return bool(common_rate < 2.5 * rare_rate)
        share, twice = (counts[common] > 0).mean(), (counts[common] > 1).mean()
        if share >= 0.25 and twice < 0.15 * (share + (1 - share) * np.log(1.0001 - share)):
            return False  # Chance would often put it in twice. What comes just once is a format.
        as_long = self._lengths[rare] >= np.median(self._lengths[common])
        unchanged = share - 0.2 * abs(change.after - change.before)
        if as_long.sum() >= 20 and as_long.mean() < 0.35 and (counts[rare][as_long] > 0).mean() > unchanged:
            return True  # The texts that are long enough have it on both sides.
        expected = np.interp(change.before, self._chance(earlier), self._chance(later))
        return bool((expected - change.before) / (change.after - change.before) > 0.4)

    def _chance(self, rows: slice) -> Floats:
        """The share of these texts that would have a phrase, at each of a range of rates."""
        if (span := (rows.start, rows.stop)) not in self._chances:
            some = self._lengths[rows][:: 1 + (rows.stop - rows.start) // 300]
            self._chances[span] = (1 - np.exp(-self._rates * some)).mean(1)
        return self._chances[span]


def _explaining(phrase: "_Phrase", leaders: Sequence["_Phrase"], steps: Ints) -> "_Phrase | None":
    """The leader that says the same, if the phrase hardly changes once the leaders are allowed for."""
    if not leaders:
        return None
    earlier, later = phrase.change.sides(steps)
    inside = slice(earlier.start, later.stop)
    is_later = steps[inside] >= phrase.change.split
    columns = np.stack([is_later, *(each.values[inside] for each in [phrase, *leaders])])
    columns -= columns.mean(1, keepdims=True)
    products = columns @ columns.T
    # The sums of squares and products of time and the phrase, once the leaders are regressed out of both.
    left = products[:2, :2] - products[:2, 2:] @ np.linalg.pinv(products[2:, 2:]) @ products[2:, :2]
    (time, both), (_, own) = left
    if time > 0.02 * products[0, 0]:
        effect, raw = both / time, products[0, 1] / products[0, 0]
        error = np.sqrt(max(own - effect * both, 1e-9) / len(is_later) / time)
        if effect * raw > 0.45 * raw**2 and abs(effect) > 5 * error:
            return None
    return leaders[int(np.argmax(products[1, 2:] ** 2 / (products.diagonal()[2:] + 1e-9)))]


def _with_alternatives_joined(leaders: Sequence["_Phrase"], search: Search) -> list["_Phrase"]:
    """Phrases that spread together and are never used together are ways of saying one thing."""
    steps = search.sample.steps

    def are_alternatives(one: _Phrase, other: _Phrase) -> bool:
        common = other.change.sides(steps)[other.change.direction > 0]
        by_chance = one.values[common].mean() * other.values[common].sum()
        return bool(
            one.change.direction == other.change.direction
            and abs(one.change.split - other.change.split) <= 0.15 * np.ptp(steps)
            and one.values[common] @ other.values[common] < 0.25 * by_chance - 1
        )

    joined: list[_Phrase] = []
    for phrase in leaders:
        if first := next((each for each in joined if are_alternatives(each, phrase)), None):
            first.alternatives.append(phrase)
            first.values = np.maximum(first.values, phrase.values)
            before, after = (float(first.values[side].mean()) for side in first.change.sides(steps))
            first.change = replace(first.change, before=before, after=after)
            first.preference = search.preference(first.values, first.change)
        else:
            joined.append(phrase)
    return joined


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
        merit = self.change.size * (1 + max(0, self.preference.strength)) * (0.95 if self.times > 1 else 1)
        if self.change.direction > 0:
            return merit
        # When something new takes over, the ordinary words that it displaces say less than it does.
        counts = self.table.column(self.key)
        return merit * (0.95 if counts.sum() < 1.5 * np.count_nonzero(counts) else 0.75)

    @property
    def is_plain(self) -> bool:
        """False for a lone number, or a way of starting or ending a text or a line: often a side effect."""
        quoted = self.quotation
        return not (quoted.text == "N" or "\n" in quoted.text or quoted.at_start or quoted.at_end)

    def best_worded(self) -> "_Phrase":
        """Itself if it is plain, else any plain companion that is nearly as strong."""
        close = [each for each in self.companions[:12] if each.merit > 0.7 * self.merit]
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
