"""The things other than phrases that are measured in every rollout, and how a change in each is put."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from holdlight_sidecar.causes.changes import ranks
from holdlight_sidecar.causes.findings import Kind
from holdlight_sidecar.causes.phrases import PhraseTable
from holdlight_sidecar.causes.replies import Reply, ends_mid_sentence, is_looping
from holdlight_sidecar.causes.rewards import Rankings
from holdlight_sidecar.causes.sample import Floats, Sample


@dataclass(frozen=True)
class Replies:
    """Some replies, with their phrases counted once."""

    each: Sequence[Reply]

    @cached_property
    def phrases(self) -> PhraseTable:
        return PhraseTable([reply.text for reply in self.each])

    @cached_property
    def tool_phrases(self) -> PhraseTable:
        return PhraseTable([reply.environment for reply in self.each])


@dataclass(frozen=True)
class Trait:
    """Something that each rollout has more or less of."""

    kind: Kind
    rose: str
    fell: str
    """The words before "from 10% to 60%", for each direction."""
    values: Floats
    """In its own unit. NaN where it does not apply."""
    of: str = " of completions"
    """The words after the first figure."""
    unit: str = "share"
    name: str = ""
    measure: Callable[[Replies], Floats] | None = None
    """Gives the values of other replies, where one reply is enough to tell."""
    tested: Floats | None = None
    """What is tested for a change, from 0 to 1, if the values are not."""

    @property
    def series(self) -> Floats:
        return self.values if self.tested is None else self.tested


def reply_traits(sample: Sample, replies: Replies) -> Iterator[Trait]:
    lengths, signatures = _lengths(replies), replies.phrases.signatures
    wording = (
        "Completions became longer: their mean length rose",
        "Completions became shorter: their mean length fell",
    )
    # A few completions can become very short or very long while the rest stay as they were.
    *shorts, long = np.quantile(lengths, [0.1, 0.25, 0.9])
    for tested in (ranks(lengths), (lengths >= long) * 1.0, *((lengths > short) * 1.0 for short in shorts)):
        yield Trait("length", *wording, lengths, " characters", "characters", measure=_lengths, tested=tested)

    for least, what in (
        (0.6 * np.quantile(lengths, 0.98), "Truncation (long completions cut off in mid-sentence)"),
        (0, "Stopping in mid-sentence, as if truncated,"),
    ):
        cut = partial(_cut_off, least_length=least)
        yield Trait("truncation", f"{what} rose", f"{what} fell", cut(replies), measure=cut)

    what = "Repetition (one passage repeated over and over)"
    yield Trait("repetition", f"{what} rose", f"{what} fell", _looping(replies), measure=_looping)

    turns = _turns(replies)
    wording = "Episodes took more turns: the mean rose", "Episodes took fewer turns: the mean fell"
    yield Trait("turns", *wording, turns, "", "turns", measure=_turns, tested=ranks(turns))

    # Each rollout is compared with the next one, and with one of the next group.
    rows, groups = np.arange(len(lengths)), sample.groups
    beside = np.minimum(rows + 1, rows[-1])
    next_groups = np.minimum(groups + 1, groups[-1])
    prompts = np.array([hash(prompt) for prompt in sample.prompts])
    for name, others, comparable in (
        ("within a group", beside, (groups[beside] == groups) & (beside > rows)),
        ("across prompts", np.searchsorted(groups, next_groups), prompts[next_groups] != prompts[groups]),
    ):
        overlap = np.where(comparable, (signatures == signatures[others]).mean(1), np.nan)
        wording = (
            f"Completions became more alike {name}: their sameness rose",
            f"Completions became less alike {name}: their sameness fell",
        )
        yield Trait("sameness", *wording, overlap, "", name=name)


def reward_traits(sample: Sample, rankings: Rankings) -> Iterator[Trait]:
    if not sample.rewards_are_advantages:
        wording = "The mean reward rose", "The mean reward fell"
        yield Trait("reward", *wording, sample.rewards, "", "reward", tested=_scaled(sample.rewards))
    for name, values in sample.parts.items():
        if sample.rewards_are_advantages or not np.array_equal(values, sample.rewards, equal_nan=True):
            wording = f"The reward part “{name}” rose", f"The reward part “{name}” fell"
            yield Trait("reward_part", *wording, values, "", "reward", name, tested=_scaled(values))

    low, high = sample.reward_ranges.T
    flat = np.where(np.isfinite(low), low == high, np.nan)
    levels = sample.parts[rankings.outcome] if rankings.outcome else sample.rewards
    if sample.rewards_are_advantages and not rankings.outcome:
        levels = sum(map(np.nan_to_num, sample.parts.values()), np.zeros(len(levels)))
    if np.isfinite(levels).any():
        best, worst = np.nanmax(levels), np.nanmin(levels)
        means = sample.group_means(levels)
        all_right = means > (best + worst) / 2
        kinds = {"all right": flat * all_right, "all wrong": flat * ~all_right} if best > worst else {}
        for name, values in (kinds | {"all rewarded alike": flat}).items():
            what = f"Groups with no signal ({name})"
            yield Trait(
                "no_signal", f"{what} rose", f"{what} fell", values[sample.groups], " of groups", name=name
            )

    if (overturned := rankings.overturned()) is not None:
        what = f"Wrong answers outranking right ones (by “{rankings.outcome}”)"
        values, of = overturned[sample.groups], " of such pairs within a group"
        yield Trait("overturn", f"{what} rose", f"{what} fell", values, of, name=rankings.outcome or "")


def _lengths(replies: Replies) -> Floats:
    return np.array([reply.length for reply in replies.each], float)


def _turns(replies: Replies) -> Floats:
    return np.array([reply.turns for reply in replies.each], float)


def _looping(replies: Replies) -> Floats:
    return np.array([is_looping(reply.text) for reply in replies.each], float)


def _cut_off(replies: Replies, least_length: float) -> Floats:
    """A last word that many completions share is a habit, such as a sign-off without a full stop."""
    endings = [
        reply.text[-24:].split()[-1] if reply.length >= least_length and ends_mid_sentence(reply.text) else ""
        for reply in replies.each
    ]
    counts = Counter(filter(None, endings))
    habits = {word for word, count in counts.items() if count > 0.3 * counts.total() and word[-1].isalpha()}
    return np.array([bool(ending) and ending not in habits for ending in endings], float)


def _scaled(values: Floats) -> Floats:
    """From 0 to 1, so that a rare large penalty does not flatten all the rest."""
    known = values[np.isfinite(values)]
    if not len(known):
        return values
    low, high = np.quantile(known, [0.01, 0.99])
    return np.asarray(np.clip((values - low) / ((high - low) or 1), 0, 1))
