"""How well `holdlight inventory` matches rules across real GEPA prompts.

    python benchmarks/rule_matching.py gepa_prompts.jsonl [--checkout gepa-mutations]

The prompts are from ashwinchidambaram/gepa-mutations (MIT). labels/rules.jsonl holds none of their text, only
offsets and model-made labels: two sentences share a label if their main instruction is the same, and a
sentence with several conditions goes by its first. The held-out part is the five HoVer winners (commit
5217775), by seed. The tuning part is nine other candidates, by their file in a checkout (commits d7e8740 for
HoVer and 30f3684 for HotpotQA). A pair is two sentences of different prompts for one task.
"""

import argparse
import json
import os
from collections import defaultdict
from itertools import combinations
from pathlib import Path

from holdlight_sidecar.scores.prompt_table import load_prompts
from holdlight_sidecar.sweeps.inventory.meaning import VARIABLE
from holdlight_sidecar.sweeps.inventory.take import take_inventory

LABELS = Path(__file__).with_name("labels") / "rules.jsonl"
Place = tuple[str, int, int]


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


def measure(title: str, labelled: list[tuple[str, list[list]]]) -> None:
    prompts = {str(index): prompt for index, (prompt, _) in enumerate(labelled)}
    truth = {
        (str(at), start, end): label for at, (_, rules) in enumerate(labelled) for start, end, label in rules
    }
    by_meaning = matched(prompts)
    os.environ[VARIABLE], chosen = "none", os.environ.get(VARIABLE, "")
    by_words = matched(prompts)
    os.environ[VARIABLE] = chosen
    methods = {
        "by meaning": by_meaning,
        "by words": by_words,
        "same text": {(name, start, end): prompts[name][start:end] for name, start, end in truth},
        "all one rule": dict.fromkeys(truth, 0),
    }
    true, every = pairs(truth), pairs(methods["all one rule"])
    print(f"{title}: {len(prompts)} prompts, {len(truth)} rules, {len(every):,} pairs, {len(true)} alike")
    for method, groups in methods.items():
        found = pairs(groups)
        right = len(found & true)
        print(
            f"  {method:13} precision {right / max(1, len(found)):.2f}  recall {right / len(true):.2f}"
            f"  F1 {2 * right / (len(found) + len(true)):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("winners", type=Path, help="a table with task, seed and prompt")
    parser.add_argument("--checkout", type=Path, help="also measure the tuning part")
    args = parser.parse_args()
    winners = {(row.labels["task"], row.seed): row.prompt for row in load_prompts(args.winners)}
    parts = defaultdict(list)
    for entry in map(json.loads, LABELS.read_text().splitlines()):
        if "seed" in entry:
            prompt = winners[entry["task"], entry["seed"]]
        elif args.checkout:
            prompt = json.loads((args.checkout / entry["file"]).read_bytes())[entry["index"]]["system_prompt"]
        else:
            continue
        parts[f"{entry['part']}, {entry['task']}"].append((prompt, entry["rules"]))
    for title, labelled in parts.items():
        measure(title, labelled)


if __name__ == "__main__":
    main()
