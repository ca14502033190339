"""Commands from launch to exit, on inputs of a usual size and of ten times that.

python benchmarks/commands.py
"""

import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import holdlight
from harness import GSM8K, HOLDLIGHT, SHARED_DATA, command_seconds, heading, progress, row, serve
from workloads import read_rows, write_rows

REPLAY_TARGET, HELP_TARGET = 1000, 0.3


def healthy_scores(runs: int, reads: int, cases: int) -> np.ndarray:
    rng = np.random.default_rng(cases)
    chance = rng.beta(0.5, 0.5, cases) * np.linspace(0.8, 1, reads)[:, None]
    return (rng.random((runs, reads, cases)) < chance).astype(int)


def write_scores(path: Path, runs: int, reads: int, cases: int) -> Path:
    run, step, case = np.indices((runs, reads, cases)).reshape(3, -1)
    table = {"run": run, "step": step, "case_id": case, "score": healthy_scores(runs, reads, cases).ravel()}
    pyarrow.csv.write_csv(pa.table(table), path)
    return path


def write_frozen(path: Path, copies: int) -> Path:
    rows = read_rows(GSM8K)
    varied = (each | {"question": f"{each['question']} ({copy})"} for copy in range(copies) for each in rows)
    return write_rows(path, varied)


def write_prompts(folder: Path, prompts: int, sentences: int) -> list[Path]:
    """Sentences of real optimised prompts and of word problems, so that ten times the text has new ones."""
    texts = [each["prompt"] for each in read_rows(SHARED_DATA / "prompts" / "gepa_prompts.jsonl")]
    texts += [each["question"] for each in read_rows(GSM8K)]
    pool = list(dict.fromkeys(re.split(r"(?<=\.)\s+", " ".join(texts))))[: prompts * sentences]
    paths = [folder / f"prompt-{prompts}-{number}.txt" for number in range(prompts)]
    for number, path in enumerate(paths):
        path.write_text("\n".join(random.Random(number).sample(pool, sentences)))
    return paths


def write_log(folder: Path, seeds: int, reads: int, cases: int) -> Path:
    with serve(folder) as sidecar:
        for seed, scores in enumerate(healthy_scores(seeds, reads, cases)):
            with holdlight.connect(sidecar.address, run=f"seed-{seed}", seed=seed, sweep="sweep") as run:
                for step, read in enumerate(scores):
                    run.scores(step, case_ids=range(cases), scores=read)
                run.wait(reads - 1)
    return sidecar.data


def timed(what: str, *arguments: object) -> None:
    row(what, f"{command_seconds([*HOLDLIGHT, *arguments]):.2f} s")


def replay(folder: Path, runs: int) -> None:
    verdicts = runs * 60
    table = write_scores(folder / "replay.csv", runs, 60, 500)
    rate = verdicts / command_seconds([*HOLDLIGHT, "replay", table, "--json"])
    what = f"`replay`, {verdicts:,} verdicts at 500 cases"
    row(what, f"{rate:,.0f} a second", target=f"{REPLAY_TARGET:,}", met=rate >= REPLAY_TARGET)


def main(folder: Path) -> None:
    heading("Commands, from launch to exit")
    spent = command_seconds([*HOLDLIGHT, "--help"], 9)
    row("`--help`", f"{spent:.2f} s", target=f"{HELP_TARGET} s", met=spent <= HELP_TARGET)
    for size in (1, 10):
        progress(f"{size} times the usual size")
        replay(folder, 20 * size)
        timed(f"`frozen`, {1319 * size:,} cases", "frozen", write_frozen(folder / "frozen.jsonl", size))
        table = write_scores(folder / "winners.csv", 6, 1, 1000 * size)
        timed(f"`compare`, {1000 * size:,} cases", "compare", f"{table}:0", f"{table}:1")
        timed(
            f"`report --scores`, 5 seeds, {1000 * size:,} cases", "report", "--scores", table, "--baseline=0"
        )
        data = write_log(folder / f"log-{size}", 3, 60 * size, 500)
        timed(f"`report` of a run, {60 * size} reads of 500 cases", "report", "seed-0", "--data", data)
        timed(f"`report` of 3 seeds, {60 * size} reads each", "report", "--sweep=sweep", "--data", data)
        timed(
            f"`inventory`, {3 * size} prompts of 40 sentences",
            "inventory",
            *write_prompts(folder, 3 * size, 40),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
