"""How well `holdlight inventory` matches rules across prompts.

    python benchmarks/rule_matching.py [--winners gepa_prompts.jsonl] [--checkout gepa-mutations] [--part P]

labels/short_rules.tsv has model-written rules, three wordings to a line, many beside their opposites.

labels/rules.jsonl is for real GEPA prompts, from ashwinchidambaram/gepa-mutations (MIT). It holds none of
their text, only offsets and model-made labels: two sentences share a label if their main instruction is the
same, and a sentence with several conditions goes by its first. The held-out part is the first rewritten
candidate of five PUPA searches and four AIME ones. The tuning part is the five HoVer winners (commit
5217775), by seed, and nine other candidates. Candidates go by their file in a checkout (commit d7e8740 for
HoVer and AIME, 30f3684 for HotpotQA; each PUPA entry names its own). A pair is two sentences of different
prompts for one task.
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations
from pathlib import Path
from unittest.mock import patch

from holdlight_sidecar.scores.prompt_table import load_prompts
from holdlight_sidecar.sweeps.inventory.shared_rules import take_inventory

LABELS = Path(__file__).with_name("labels")
Place = tuple[str, int, int]
Labelled = tuple[str, list[list]]
"""A prompt, and the start, end and label of each of its rules."""


def matched(prompts: dict[str, str]) -> dict[Place, object]:
    rules = take_inventory(prompts, breakdowns={}).rules
    return {
        (name, span.start, span.end): index
        for index, rule in enumerate(rules)
        for name, spans in rule.support.items()
        for span in spans
    }


def pairs(groups: dict[Place, object]) -> set[tuple[Place, Place]]:
    return {(a, b) for a, b in combinations(sorted(groups), 2) if a[0] != b[0] and groups[a] == groups[b]}


def measure(title: str, labelled: list[Labelled]) -> None:
    prompts = {str(index): prompt for index, (prompt, _) in enumerate(labelled)}
    truth = {
        (str(at), start, end): label for at, (_, rules) in enumerate(labelled) for start, end, label in rules
    }
    methods = {"by meaning": matched(prompts)}
    with patch.dict(os.environ, HOLDLIGHT_EMBEDDING_MODEL="none"):
        methods["by words"] = matched(prompts)
    methods["same text"] = {(name, start, end): prompts[name][start:end] for name, start, end in truth}
    methods["all one rule"] = dict.fromkeys(truth, 0)
    true, every = pairs(truth), pairs(methods["all one rule"])
    print(f"{title}: {len(prompts)} prompts, {len(truth)} rules, {len(every):,} pairs, {len(true)} alike")
    for method, groups in methods.items():
        found = pairs(groups)
        right = len(found & true)
        print(
            f"  {method:13} precision {right / max(1, len(found)):.2f}  recall {right / len(true):.2f}"
            f"  F1 {2 * right / (len(found) + len(true)):.2f}"
        )


def short_prompts(part: str) -> Iterator[Labelled]:
    """Three prompts, each with one wording of every short rule."""
    rows = [line.split("\t") for line in (LABELS / "short_rules.tsv").read_text().splitlines()]
    for rules in zip(*(row[1:] for row in rows if row[0] == part), strict=True):
        ends = accumulate(len(rule) + 1 for rule in rules)
        yield "\n".join(rules), [[end - 1 - len(rules[at]), end - 1, at] for at, end in enumerate(ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--winners", type=Path, help="a table of the HoVer winners: task, seed and prompt")
    parser.add_argument("--checkout", type=Path, help="a checkout of gepa-mutations")
    parser.add_argument("--part", choices=["held-out", "tuning"], default="held-out")
    args = parser.parse_args()
    rows = load_prompts(args.winners) if args.winners else []
    winners = {(row.labels["task"], row.seed): row.prompt for row in rows}
    tasks = defaultdict(list, {"short rules": list(short_prompts(args.part))})
    for entry in map(json.loads, (LABELS / "rules.jsonl").read_text().splitlines()):
        if entry["part"] != args.part:
            continue
        if "seed" in entry and winners:
            tasks[f"{entry['task']} winners"].append((winners[entry["task"], entry["seed"]], entry["rules"]))
        elif "file" in entry and args.checkout:
            candidate = json.loads((args.checkout / entry["file"]).read_bytes())[entry["index"]]
            tasks[entry["task"]].append((candidate["system_prompt"], entry["rules"]))
    for task, labelled in tasks.items():
        measure(task, labelled)


if __name__ == "__main__":
    main()
