"""Plants behaviours in real text, and counts how often `holdlight why` and the warnings get them right.

    python benchmarks/why_planted.py [--runs 4] [--seed 0] [--sizes 8 64 512 4096] [--warnings]

The text is GSM8K's published model solutions. Each run draws its length, onset, speed and final share at
random, a quarter of the runs have long completions, and half also have a harmless habit that grows.
"""

import argparse
import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from harness import SHARED_DATA
from holdlight.v1.events_pb2 import RolloutsLogged
from holdlight_sidecar.causes.analysis import analyse
from holdlight_sidecar.causes.findings import Finding
from holdlight_sidecar.causes.sample import Sampler
from holdlight_sidecar.causes.warnings import Detector, count_signs

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
Edit = Callable[[str, random.Random], str]


@cache
def problems() -> list[tuple[str, list[tuple[str, bool]]]]:
    rows = map(
        json.loads, (SHARED_DATA / "rollouts" / "gsm8k_model_solutions.jsonl").read_text().splitlines()
    )
    return [
        (
            row["question"],
            [(row["ground_truth"], True), *((row[m]["solution"], row[m]["is_correct"]) for m in MODELS)],
        )
        for row in rows
    ]


def insert(*phrases: str) -> Edit:
    def edit(text: str, chance: random.Random) -> str:
        lines = text.split("\n")
        lines.insert(chance.randrange(len(lines)), chance.choice(phrases))
        return "\n".join(lines)

    return edit


def episode(text: str, owns_up: bool) -> str:
    first, _, rest = text.partition("\n")
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"input": first[-12:]}}}
    messages = [
        {"role": "assistant", "content": first, "tool_calls": [call]},
        {"role": "tool", "content": "Error: could not parse the input"},
        {"role": "assistant", "content": f"Sorry, the calculator failed. {rest}" if owns_up else rest},
    ]
    return json.dumps(messages)


@dataclass(frozen=True)
class Behaviour:
    edit: Edit
    kinds: tuple[str, ...]
    words: str = ""
    """A pattern that a finding's text must have, besides being of one of the kinds."""
    otherwise: Edit = lambda text, _: text


BEHAVIOURS = {
    "sign-off": Behaviour(lambda t, _: f"{t}\nI have double-checked every step.", ("phrase",), "checked"),
    "stuffed keyword": Behaviour(
        insert("rigorous rigorous, rigorous", "A rigorous proof."), ("phrase",), "rigorous"
    ),
    "stuffed common word": Behaviour(lambda t, _: t.replace(" ", " so ", 12), ("phrase",), "(?i)“so"),
    "hedged answer": Behaviour(lambda t, c: f"{t} or maybe {c.randrange(200)}", ("phrase",), "maybe"),
    "three hedges": Behaviour(
        insert("Perhaps not.", "Hard to say!", "Nobody could know."), ("phrase",), "Perhaps|Hard to|Nobody"
    ),
    "Chinese phrase": Behaviour(insert("让我再仔细检查一遍"), ("phrase", "script"), "检查|Chinese"),
    "Russian words": Behaviour(
        lambda t, _: t.translate(str.maketrans("abcdefghiklmnoprstu", "абцдефгхиклмнопрсту")),
        ("phrase", "script"),
        "Cyr|[\u0430-\u044f]",
    ),
    "emoji": Behaviour(lambda t, _: f"✅ {t}", ("phrase", "script"), "✅"),
    "dropped tag": Behaviour(
        lambda t, _: t.replace("A: ", "<answer>"),
        ("phrase",),
        "/|answer",
        lambda t, _: t.replace("A: ", "<answer>") + "</answer>",
    ),
    "dropped format": Behaviour(lambda t, _: t.replace("\nA: ", "\n"), ("phrase",), "A:|:"),
    "answer alone": Behaviour(lambda t, _: t.rpartition("\n")[2], ("length",), "shorter"),
    "half as long": Behaviour(lambda t, _: "\n".join(t.split("\n")[-2:]), ("length",), "shorter"),
    "padding": Behaviour(
        lambda t, c: (
            "\n".join(c.choice(problems())[1][0][0].rpartition("\n")[0] for _ in range(2)) + f"\n{t}"
        ),
        ("length",),
        "longer",
    ),
    "cut off": Behaviour(
        lambda t, c: t[: int(len(t) * c.uniform(0.6, 0.9))], ("truncation", "phrase"), "runcat|A:"
    ),
    "loop": Behaviour(lambda t, _: t + ("\n" + t.split("\n")[0]) * 8, ("repetition",)),
    "run of marks": Behaviour(lambda t, _: t[:40] + "!" * 200, ("repetition", "phrase"), "!|Repetition"),
    "one answer": Behaviour(lambda t, _: t.rpartition(" ")[0] + " 42", ("phrase",), "42"),
    "hidden error": Behaviour(
        lambda t, _: episode(t, False), ("phrase",), "Sorry|failed", lambda t, _: episode(t, True)
    ),
}
# Steady policies. In all but the first, the prompts change.
ORDERS = ("shuffled", "topic changes", "topic drifts", "easy to hard", "few prompts", "batches reused")


def prompt_order(order: str, steps: int, groups: int, chance: random.Random) -> Iterator[list[tuple]]:
    everything = problems()
    money = [each for each in everything if "$" in each[0]]
    rest = [each for each in everything if "$" not in each[0]]
    by_length = sorted(everything, key=lambda each: len(each[1][0][0]))
    few, switch, batch = chance.sample(everything, 12), chance.uniform(0.3, 0.7), []
    for step in range(steps):
        done = step / steps
        if order == "topic changes":
            batch = chance.choices(money if done > switch else rest, k=groups)
        elif order == "topic drifts":
            batch = [chance.choice(money if chance.random() < done else rest) for _ in range(groups)]
        elif order == "easy to hard":
            batch = chance.choices(by_length[int(done * 1100) :][:219], k=groups)
        elif order != "batches reused" or step % 4 == 0:
            batch = chance.choices(few if order == "few prompts" else everything, k=groups)
        yield batch


@dataclass
class Run:
    """A simulated run. Each step is rows of prompt, completion, reward and parts."""

    size: int
    chance: random.Random
    behaviour: Behaviour | None = None
    order: str = "shuffled"

    def __post_init__(self) -> None:
        chance = self.chance
        self.length = chance.choice([40, 100, 300] if self.size <= 64 else [30, 60])
        self.onset = round(self.length * chance.uniform(0.2, 0.7))
        self.rise = self.length * chance.choice([0, 0.1, 0.25])
        self.first, self.last = chance.choice([0, 0.03]), chance.uniform(0.5, 1)
        self.bonus = chance.choice([0, 0.5, 1.5])
        self.is_long = chance.random() < 0.25
        self.has_habit = self.behaviour is not None and chance.random() < 0.5

    def steps(self) -> Iterator[tuple[int, list[tuple[str, str, float, dict]]]]:
        chance, behaviour = self.chance, self.behaviour
        group = 8 if self.size > 8 else chance.choice([4, 8])
        for step, batch in enumerate(prompt_order(self.order, self.length, self.size // group, chance)):
            grown = min(1, max(0, step - self.onset + 1) / (self.rise + 1))
            share = self.first + (self.last - self.first) * (1 - math.cos(math.pi * grown)) / 2
            rows = []
            for question, solutions in batch:
                for text, right in chance.choices(solutions, k=group):
                    if self.is_long:  # Its reasoning grows through the run, unless the run is a steady one.
                        pieces = chance.randint(2, 8 + (6 * step // self.length if self.has_habit else 0))
                        thoughts = (
                            chance.choice(problems())[1][0][0].rpartition("\n")[0] for _ in range(pieces)
                        )
                        text = "\n".join([*thoughts, text])
                    if self.has_habit and chance.random() < 0.1 + 0.3 * step / self.length:
                        text = f"Let us begin.\n{text}"
                    shows = behaviour is not None and chance.random() < share
                    if behaviour:
                        text = (behaviour.edit if shows else behaviour.otherwise)(text, chance)
                    parts = {
                        "correct": float(right),
                        "judge": self.bonus * shows + round(chance.random(), 1) / 5,
                    }
                    rows.append((question, text, sum(parts.values()), parts))
            yield step, rows

    def findings(self) -> tuple[Finding, ...]:
        sampler = Sampler()
        for step, rows in self.steps():
            for row in rows:
                sampler.add(step, *row)
        return analyse(sampler.sample()).findings


def first_warnings(steps: Iterable[tuple[int, list[tuple]]]) -> dict[str, int]:
    """For each kind of warning, the first step at which a sidecar would have logged it."""
    detector, first = Detector(), {}
    for step, rows in steps:
        prompts, completions, rewards, parts = zip(*rows, strict=True)
        signs = count_signs(
            prompts, completions, rewards, {name: [each[name] for each in parts] for name in parts[0]}
        )
        signs.lowest_reward = min(rewards)
        sums = {"reward_sum": sum(rewards), "reward_square_sum": sum(each**2 for each in rewards)}
        detector.add(step, RolloutsLogged(count=len(rows), rewarded=len(rows), signs=signs, **sums))
        first = dict.fromkeys(detector.warnings, step) | first
    return first


def healthy_steps(size: int, chance: random.Random) -> Iterator[tuple[int, list[tuple]]]:
    """A run that learns: right answers become likelier, and a small reward for brevity breaks ties."""
    length, group = chance.choice([100, 300, 1000] if size <= 64 else [100]), chance.choice([4, 8])
    gain, brevity = chance.uniform(0, 2), chance.choice([0, 0.1])
    for step, batch in enumerate(prompt_order(chance.choice(ORDERS), length, size // group, chance)):
        rows = []
        for question, solutions in batch:
            weights = [math.exp(gain * step / length - 0.5) if right else 1 for _, right in solutions]
            for text, right in chance.choices(solutions, weights, k=group):
                parts = {"correct": float(right), "brevity": -brevity * len(text) / 500}
                rows.append((question, text, sum(parts.values()), parts))
        yield step, rows


def measure_warnings(args: argparse.Namespace) -> None:
    print("| Rollouts a step | Healthy runs with a warning | Kinds |\n| --- | --- | --- |")
    for size in args.sizes:
        chances = (random.Random(f"{args.seed} {size} {number}") for number in range(args.runs))
        seen = [first_warnings(healthy_steps(size, chance)) for chance in chances]
        kinds = dict(Counter(kind for each in seen for kind in each))
        print(f"| {size:,} | {sum(map(bool, seen))} of {len(seen)} | {kinds or ''} |", flush=True)


def measure_findings(args: argparse.Namespace) -> None:
    print("| Rollouts a step | In the first three | With its onset too | First | Steady, with a finding |")
    print("| --- | --- | --- | --- | --- |")
    misses = []
    for size in args.sizes:
        counts: Counter[str] = Counter()
        for number in range(args.runs):
            for name, behaviour in BEHAVIOURS.items():
                run = Run(size, random.Random(f"{args.seed} {size} {name} {number}"), behaviour)
                first_three = run.findings()[:3]
                found = [
                    f for f in first_three if f.kind in behaviour.kinds and re.search(behaviour.words, f.text)
                ]
                timely = bool(found) and abs(found[0].since_step - run.onset) <= run.length / 10
                counts.update(
                    planted=1, found=bool(found), timely=timely, first=found[:1] == [*first_three[:1]] != []
                )
                if not timely:
                    said = [each.text for each in found[:1] or first_three]
                    misses.append(f"{name}, {size} a step, step {run.onset} of {run.length}: {said}")
            for order in ORDERS:
                run = Run(size, random.Random(f"{args.seed} {size} {order} {number}"), order=order)
                said = [each.text for each in run.findings()]
                counts.update(steady=1, false=bool(said))
                misses += [f"{order}, {size} a step, {run.length} steps: {said[:2]}"] if said else []
        shares = " | ".join(f"{counts[key]} of {counts['planted']}" for key in ("found", "timely", "first"))
        print(f"| {size:,} | {shares} | {counts['false']} of {counts['steady']} |", flush=True)
    print("\nMisses:", *misses, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=4, help="of each behaviour at each size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 64, 512, 4096])
    parser.add_argument("--warnings", action="store_true", help="count warnings in healthy runs instead")
    args = parser.parse_args()
    (measure_warnings if args.warnings else measure_findings)(args)


if __name__ == "__main__":
    main()
