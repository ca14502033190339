"""The rules of a sweep's winners, matched across them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean

from holdlight_sidecar.sweeps.inventory.breakdown import remembered
from holdlight_sidecar.sweeps.inventory.clusters import cluster
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.meaning import NoEmbeddings, Progress, embed, embedding_model
from holdlight_sidecar.sweeps.inventory.model import Breakdown, Flag, Inventory, Rule, Span, Statement
from holdlight_sidecar.sweeps.inventory.sentences import sentences
from holdlight_sidecar.sweeps.inventory.stance import inverts, opposed, stance
from holdlight_sidecar.sweeps.inventory.words import WORD, gist, stems

NEAR_IDENTICAL = 0.8
"""The share of word pairs that every two winners must have in common."""


def take_inventory(
    prompts: Mapping[str, str],
    baseline: str | None = None,
    *,
    breakdowns: Mapping[str, Breakdown] | None = None,
    progress: Progress | None = None,
) -> Inventory:
    """`breakdowns` are by prompt. Without them, those that `holdlight inventory` last made are used."""
    names = identical_groups(prompts)
    winners = {group[0]: prompts[group[0]] for group in names}
    texts = [*winners.values(), *([baseline] if baseline else [])]
    known = remembered(texts) if breakdowns is None else breakdowns
    broken = [known[text] for text in texts] if known.keys() >= set(texts) else []
    statements = [each.statements for each in broken] or list(map(sentences, texts))
    groups, matching, by_meaning = _match(statements, progress)
    flags = {name: found for name, prompt in prompts.items() if (found := find_flags(prompt))}
    rules = _rules(groups, dict(zip(winners, statements, strict=False)), statements[len(winners) :], flags)
    return Inventory(
        rules=rules,
        winners=len(winners),
        flags=flags,
        near_identical=len(prompts) > 1 and _near_identical(list(winners.values()), baseline or ""),
        dropped=sum(each.dropped for each in broken),
        method=f"{_finding(broken)} {matching}",
        by_meaning=by_meaning,
        identical=[group for group in names if len(group) > 1],
        has_baseline=baseline is not None,
    )


def identical_groups(prompts: Mapping[str, str]) -> list[list[str]]:
    """The names of each prompt. White space alone does not make another."""
    names = defaultdict(list)
    for name, prompt in prompts.items():
        names[" ".join(prompt.split())].append(name)
    return list(names.values())


def _finding(broken: Sequence[Breakdown]) -> str:
    if not broken:
        return (
            "No capable model broke the prompts down (`holdlight inventory --model`), "
            "so their sentences and list items serve as rules."
        )
    models = " and ".join(sorted({each.model for each in broken}))
    kept = sum(each.passed_over for each in broken)
    return f"{models} broke the prompts into rules" + (
        f"; where it made none, sentences serve as rules ({kept:,})." if kept else "."
    )


def _match(
    statements: Sequence[Sequence[Statement]], progress: Progress | None
) -> tuple[list[list[str]], str, bool]:
    by_prompt = [[statement.text for statement in each] for each in statements]
    row = {text: index for index, text in enumerate(text for each in by_prompt for text in each)}
    texts = sorted(row)  # The order of the prompts must not matter.
    gists = [list(map(gist, each)) for each in by_prompt]
    try:
        embeddings = embed(gists, progress)[[row[text] for text in texts]] if texts else None
        how, by_meaning = f"They were matched by meaning, with {embedding_model()}.", True
    except NoEmbeddings as reason:
        embeddings, by_meaning = None, False
        how = f"They were matched by their words alone, which misses paraphrases ({reason})."
    return [[texts[index] for index in group] for group in cluster(texts, embeddings)], how, by_meaning


def _rules(
    groups: Sequence[Sequence[str]],
    winners: Mapping[str, Sequence[Statement]],
    baseline: Sequence[Sequence[Statement]],
    flags: Mapping[str, Sequence[Flag]],
) -> list[Rule]:
    group_of = {text: index for index, group in enumerate(groups) for text in group}
    inherited = {group_of[statement.text] for each in baseline for statement in each}
    starting = [(statement.text, set(stems(statement.text))) for each in baseline for statement in each]
    worded = {statement.text for each in winners.values() for statement in each}
    support: dict[int, dict[str, list[Span]]] = {}
    place: dict[int, list[float]] = defaultdict(list)
    for name, statements in winners.items():
        for position, statement in enumerate(statements):
            index = group_of[statement.text]
            spans = support.setdefault(index, {}).setdefault(name, [])
            spans += [statement.span] * (statement.span not in spans)
            place[index].append(position / len(statements))
    rules = []
    for index in support:
        flagged = any(
            span.overlaps(flag.span)
            for name, spans in support[index].items()
            for flag in flags.get(name, ())
            for span in spans
        )
        shared = len(support[index]) > max(1, len(winners) / 2)
        text = next(text for text in groups[index] if text in worded)
        old = index in inherited or _part_of(text, starting)
        rules.append(
            Rule(text, support[index], old, shared and not old and not flagged, flagged, fmean(place[index]))
        )
    return sorted(rules, key=lambda rule: (-len(rule.support), rule.place, rule.text))


def _part_of(rule: str, sentences: Sequence[tuple[str, set[str]]]) -> bool:
    """A longer sentence can hold the rule and yet not match it as a whole."""
    words = set(stems(gist(rule)))
    return bool(words) and any(
        words <= held and not opposed(stance(rule), stance(text)) and not inverts(stance(rule), stance(text))
        for text, held in sentences
    )


def _near_identical(prompts: Sequence[str], baseline: str) -> bool:
    """In what they add: a long starting prompt that all of them keep is no sign of agreement."""
    kept = _word_pairs(baseline)
    added = [_word_pairs(prompt) - kept for prompt in prompts]
    return all(2 * len(a & b) >= NEAR_IDENTICAL * (len(a) + len(b)) for a, b in combinations(added, 2))


def _word_pairs(prompt: str) -> set[tuple[str, str]]:
    return set(pairwise(["", *WORD.findall(prompt.lower())]))
