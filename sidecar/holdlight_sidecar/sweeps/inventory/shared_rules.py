"""Taking the inventory: which rules the winning prompts share, and a draft made of those."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean

import numpy as np

from holdlight_sidecar.sweeps.inventory.cache import recall_breakdowns
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.matching import match_by_meaning, match_by_words
from holdlight_sidecar.sweeps.inventory.model import (
    Breakdown,
    Flag,
    Inventory,
    Progress,
    Rule,
    Span,
    Statement,
)
from holdlight_sidecar.sweeps.inventory.sentences import sentences
from holdlight_sidecar.sweeps.inventory.text_models import (
    ENCODER,
    ENTAILMENT,
    Entailment,
    ModelUnavailable,
    embed,
)
from holdlight_sidecar.sweeps.inventory.words import WORD, contains, gist

NEAR_IDENTICAL = 0.8
"""The share of word pairs that every two winners must have in common."""
# A winner's numbering means nothing among other rules.
_STEP = re.compile(r"^(?:step|rule) \d+[:.]\s*", re.IGNORECASE)


def take_inventory(
    prompts: Mapping[str, str],
    baseline: str | None = None,
    *,
    breakdowns: Mapping[str, Breakdown] | None = None,
    progress: Progress = lambda done, total: None,
) -> Inventory:
    """The inventory of the named prompts.

    `breakdowns` are by prompt. Without them, those that `holdlight inventory` last made are used.
    """
    names = identical_groups(prompts)
    winners = {group[0]: prompts[group[0]] for group in names}
    texts = [*winners.values(), *([baseline] if baseline else [])]
    known = recall_breakdowns(texts) if breakdowns is None else breakdowns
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
        method=f"{_how_rules_were_found(broken)} {matching}",
        by_meaning=by_meaning,
        identical=[group for group in names if len(group) > 1],
        has_baseline=baseline is not None,
    )


def draft(inventory: Inventory, baseline: str | None) -> str:
    """The fourth prompt: the starting one, then the convergent rules in the winners' order."""
    rules = sorted(inventory.convergent, key=lambda rule: rule.place)
    listed = "".join(f"- {_STEP.sub('', rule.text)}\n" for rule in rules)
    return f"{baseline.rstrip()}\n\n{listed}" if baseline and baseline.strip() else listed


def identical_groups(prompts: Mapping[str, str]) -> list[list[str]]:
    """The names of each prompt. White space alone does not make another."""
    names = defaultdict(list)
    for name, prompt in prompts.items():
        names[" ".join(prompt.split())].append(name)
    return list(names.values())


def _how_rules_were_found(broken: Sequence[Breakdown]) -> str:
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
    statements: Sequence[Sequence[Statement]], progress: Progress
) -> tuple[list[list[str]], str, bool]:
    """The groups of texts that mean the same, a sentence on the method, and whether it used the models."""
    texts = sorted({statement.text for each in statements for statement in each})
    gists = list(map(gist, texts))
    try:
        embeddings = embed([[gist(statement.text) for statement in each] for each in statements], progress)
        entailment = Entailment(gists, progress)
        vectors = np.array([embeddings[each] for each in gists])
        groups = match_by_meaning(texts, vectors, entailment.relate) if texts else []
        entailment.save()
        how, by_meaning = f"They were matched by meaning, with {ENCODER.name} and {ENTAILMENT.name}.", True
    except ModelUnavailable as reason:
        groups, by_meaning = match_by_words(texts), False
        how = f"They were matched by their words alone, which misses paraphrases ({reason})."
    return [[texts[index] for index in group] for group in groups], how, by_meaning


def _rules(
    groups: Sequence[Sequence[str]],
    winners: Mapping[str, Sequence[Statement]],
    baseline: Sequence[Sequence[Statement]],
    flags: Mapping[str, Sequence[Flag]],
) -> list[Rule]:
    group_of = {text: index for index, group in enumerate(groups) for text in group}
    inherited = {group_of[statement.text] for each in baseline for statement in each}
    starting = [statement.text for each in baseline for statement in each]
    worded = {statement.text for each in winners.values() for statement in each}
    support: dict[int, dict[str, list[Span]]] = {}
    place: dict[int, list[float]] = defaultdict(list)
    for name, statements in winners.items():
        for position, statement in enumerate(statements):
            index = group_of[statement.text]
            spans = support.setdefault(index, {}).setdefault(name, [])
            if statement.span not in spans:
                spans.append(statement.span)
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
        # A longer sentence can hold the rule and yet not match it as a whole.
        old = index in inherited or any(contains(sentence, text) for sentence in starting)
        rules.append(
            Rule(text, support[index], old, shared and not old and not flagged, flagged, fmean(place[index]))
        )
    return sorted(rules, key=lambda rule: (-len(rule.support), rule.place, rule.text))


def _near_identical(prompts: Sequence[str], baseline: str) -> bool:
    """Whether they add nearly the same. A long starting prompt that all keep is no sign of agreement."""
    kept = _word_pairs(baseline)
    added = [_word_pairs(prompt) - kept for prompt in prompts]
    return all(2 * len(a & b) >= NEAR_IDENTICAL * (len(a) + len(b)) for a, b in combinations(added, 2))


def _word_pairs(prompt: str) -> set[tuple[str, str]]:
    return set(pairwise(["", *WORD.findall(prompt.lower())]))
