"""Commands from launch to exit, on inputs of a usual size and of ten times that.

python benchmarks/commands.py [--only scores rollouts checkpoints]
"""

import argparse
import random
import re
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import holdlight
import why_scale
from harness import GSM8K, HOLDLIGHT, SHARED_DATA, command_seconds, heading, progress, row, serve
from workloads import MODEL, read_rows, save_with_random_weights, write_rows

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


def write_runs(address: str, reads: int, cases: int) -> None:
    """Two methods of three seeds, each on two sets."""
    scores = healthy_scores(12, reads, cases).reshape(2, 3, 2, reads, cases)
    for method, seed in np.ndindex(2, 3):
        with holdlight.connect(address, run=f"{'ab'[method]}-s{seed}", seed=seed, sweep="sweep") as run:
            for step, place in np.ndindex(reads, 2):
                read = scores[method, seed, place, step]
                run.scores(step, case_ids=range(cases), scores=read, set=("math", "chat")[place])
            run.flush(600)


def write_completions(path: Path, copies: int) -> Path:
    """GSM8K's own solutions, each with a boxed answer that is wrong in some copies."""
    rows = (
        {
            "prompt": each["question"],
            "answer": answer,
            "completion": f"{working}So \\boxed{{{answer}{copy or ''}}}.",
        }
        for copy in range(copies)
        for each in read_rows(GSM8K)
        for working, answer in [each["answer"].split("#### ")]
    )
    return write_rows(path, rows)


def timed(what: str, *arguments: object, repeats: int = 3) -> None:
    row(what, f"{command_seconds([*HOLDLIGHT, *arguments], repeats):.2f} s")


def replay(folder: Path, runs: int) -> None:
    verdicts = runs * 60
    table = write_scores(folder / "replay.csv", runs, 60, 500)
    rate = verdicts / command_seconds([*HOLDLIGHT, "replay", table, "--json"])
    what = f"`replay`, {verdicts:,} verdicts at 500 cases"
    row(what, f"{rate:,.0f} a second", target=f"{REPLAY_TARGET:,}", met=rate >= REPLAY_TARGET)


def on_scores(folder: Path, size: int) -> None:
    replay(folder, 20 * size)
    timed(f"`frozen`, {1319 * size:,} cases", "frozen", write_frozen(folder / "frozen.jsonl", size))
    completions = write_completions(folder / "completions.jsonl", size)
    for grader in ("numeric", "math"):
        timed(
            f"`grade --grader {grader}`, {1319 * size:,} rows",
            "grade",
            completions,
            "--grader",
            grader,
            "--json",
        )
    table = write_scores(folder / "winners.csv", 6, 1, 1000 * size)
    timed(f"`compare`, {1000 * size:,} cases", "compare", f"{table}:0", f"{table}:1")
    timed(f"`report --scores`, 5 seeds, {1000 * size:,} cases", "report", "--scores", table, "--baseline=0")
    with serve(folder / "scores") as sidecar:
        write_runs(sidecar.address, 60 * size, 500)
        where = "--data", sidecar.data
        one = write_scores(folder / "one.csv", 1, 1, 1000 * size)
        timed(f"`submit`, {1000 * size:,} cases", "submit", "sent@0", one, "--new", *where, repeats=1)
        timed("`runs hide`, with the sidecar up", "runs", "hide", "sent", *where, repeats=1)
    log = f"a stopped log of 6 runs, {60 * size} reads of two sets"
    timed(f"`status`, {log}", "status", *where)
    timed("`runs disk`, the same", "runs", "disk", *where)
    timed("`report` of a run", "report", "a-s0", *where)
    timed("`report` of the sweep", "report", "--sweep=sweep", *where)
    timed("`compare` of its two groups", "compare", "a", "b", *where)
    prompts = write_prompts(folder, 3 * size, 40)
    timed(f"`inventory`, {3 * size} prompts of 40 sentences", "inventory", *prompts)


def on_rollouts(folder: Path, size: int) -> None:
    rollouts = 100 * size * why_scale.BATCH
    with serve(folder / "rollouts") as sidecar, holdlight.connect(sidecar.address, run="run") as run:
        for step, columns in why_scale.steps(rollouts):
            run.rollouts(step, **columns)
            if step % 100 == 99:
                run.flush(600)
    where, table = ("--data", sidecar.data), folder / "rollouts.parquet"
    timed(f"`why RUN`, {rollouts:,} rollouts", "why", "run", *where)
    timed("`log export` as Parquet", "log", "export", "rollouts", "-o", table, *where, repeats=1)
    timed("`why FILE` on that", "why", table)
    timed("`log verify`", "log", "verify", *where, repeats=1)
    timed("`log recover`", "log", "recover", "--to", folder / "recovered", *where, repeats=1)
    timed("`log archive`", "log", "archive", "--to", folder / "archive", "--keep-hours=0", *where, repeats=1)


def on_checkpoints(folder: Path, size: int) -> None:
    model = Path(save_with_random_weights(MODEL, folder / "model", num_hidden_layers=30 * size))
    with serve(folder / "kept") as sidecar, holdlight.connect(sidecar.address, run="run", model=model) as run:
        for step, read in enumerate(healthy_scores(1, 2, 500)[0]):
            run.checkpoint(step, model)
            run.scores(step, case_ids=range(500), scores=read)
        run.wait(1)
        where, megabytes = ("--data", sidecar.data), sum(f.stat().st_size for f in model.iterdir()) / 1e6
        timed(f"`export`, {megabytes:,.0f} MB", "export", "run@1", folder / "exported", *where, repeats=1)
        copy = ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', model, folder / "copied"]
        row("`cp` and `sync` of the same", f"{command_seconds(copy, 1):.2f} s")


PARTS = {"scores": on_scores, "rollouts": on_rollouts, "checkpoints": on_checkpoints}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    heading("Commands, from launch to exit")
    spent = command_seconds([*HOLDLIGHT, "--help"], 9)
    row("`--help`", f"{spent:.2f} s", target=f"{HELP_TARGET} s", met=spent <= HELP_TARGET)
    for part, size in product(args.only, (1, 10)):
        progress(f"{part}, at {size} times the usual size")
        with tempfile.TemporaryDirectory() as name:
            PARTS[part](Path(name), size)


if __name__ == "__main__":
    main()
