"""From `run.checkpoint` to the verdict, beside a bare warm vLLM, lm-evaluation-harness and `generate`.

    python benchmarks/reads.py [--workloads short ...] [--checkpoints 3] [--only limit peers ...]

All score the same checkpoints on the same cases, in float32 on the CPU.
Holdlight and the bare vLLM take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import mean, median

import holdlight
import read_peers
import workloads
from harness import HOLDLIGHT, NO_TELEMETRY, ROOT, command_seconds, heading, progress, row, seconds, serve
from holdlight_sidecar.engines.placement import engine_environment
from holdlight_sidecar.engines.settings import EngineSettings

LM_EVAL_PYTHON = ROOT / ".venv-lm-eval" / "bin" / "python"
TARGETS = {"lm-evaluation-harness": 2.5, "transformers": 2.0}
LIMIT_TARGET, BUDGET_TARGET, COLLAPSE_TARGET, TOGETHER_TARGET = 1.03, 2.5, 3, 1.5
PARTS = ["limit", "peers", "budget", "collapse", "together", "eval"]
Read = Callable[[Path], tuple[float, float]]


@dataclass(frozen=True)
class Workload:
    worked_examples: int
    max_tokens: int
    long_share: float = 0
    sets: int = 1


WORKLOADS = {
    "short": Workload(0, 32),
    "long-prefix": Workload(22, 8),
    "long-tail": Workload(0, 128, long_share=0.1),
    "four-sets": Workload(0, 32, sets=4),
}


def vllm_environment() -> dict[str, str]:
    return os.environ | NO_TELEMETRY | engine_environment(EngineSettings())


@contextmanager
def sidecar_on(frozen: Path, max_tokens: int, *flags: object, sets: int = 1) -> Iterator[str]:
    """The address of a sidecar that has the file's cases, dealt into so many sets."""
    settings = ["--model", workloads.MODEL, "--grader", "numeric", "--dtype", "float32", "--engine", "vllm"]
    rows = workloads.read_rows(frozen)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(sets):
            settings += [
                "--frozen",
                workloads.write_rows(Path(folder, f"{number}.jsonl"), rows[number::sets]),
            ]
        with serve(Path(folder), *settings, "--max-tokens", max_tokens, *flags) as sidecar:
            yield sidecar.address


@contextmanager
def with_holdlight(frozen: Path, max_tokens: int, *flags: object, sets: int = 1) -> Iterator[Read]:
    with (
        sidecar_on(frozen, max_tokens, *flags, sets=sets) as address,
        holdlight.connect(address, run="benchmark") as run,
    ):
        run.wait(0)
        steps = count(1)

        def read(checkpoint: Path) -> tuple[float, float]:
            step, began = next(steps), time.perf_counter()
            run.checkpoint(step, checkpoint)
            verdict = run.wait(step)
            if verdict is None or verdict.score is None:
                raise SystemExit(f"the read failed: {verdict}")
            return time.perf_counter() - began, mean(each.score for each in verdict.sets.values())

        yield read


@contextmanager
def with_warm_peer(name: str, frozen: Path, max_tokens: int) -> Iterator[Read]:
    command = [sys.executable, read_peers.__file__, name, workloads.MODEL, str(frozen), str(max_tokens)]
    environment = vllm_environment() if name == "vllm" else os.environ | NO_TELEMETRY
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as peer:
        prefix = read_peers.ANSWER
        answers = (json.loads(line.removeprefix(prefix)) for line in peer.stdout if line.startswith(prefix))
        next(answers)

        def read(checkpoint: Path) -> tuple[float, float]:
            print(checkpoint, file=peer.stdin, flush=True)
            return tuple(next(answers))

        yield read


def with_lm_eval(frozen: Path, max_tokens: int, checkpoint: Path) -> tuple[float, float]:
    folder = frozen.with_suffix("")
    command = [LM_EVAL_PYTHON, "-m", "lm_eval"]
    command += read_peers.lm_eval_arguments(frozen, checkpoint, max_tokens, folder)
    environment = vllm_environment() | {"HF_DATASETS_CACHE": str(folder / "cache")}
    began = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    spent = time.perf_counter() - began
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    [results] = folder.rglob("results_*.json")
    return spent, json.loads(results.read_text())["results"]["frozen"]["exact_match,last"]


def shown(spent: float, score: float) -> str:
    return f"{spent:.2f} s, score {score:.3f}"


def one_workload(name: str, folder: Path, checkpoints: list[Path], with_peers: bool) -> dict[str, float]:
    work = WORKLOADS[name]
    frozen = workloads.write_sums(folder / f"{name}.jsonl", 128, work.worked_examples, work.long_share)
    progress(f"{name}: Holdlight and a bare vLLM")
    with (
        with_holdlight(frozen, work.max_tokens, sets=work.sets) as ours,
        with_warm_peer("vllm", frozen, work.max_tokens) as bare,
    ):
        ours(checkpoints[-1])  # Its first swap includes the trial that shows swaps to be exact.
        bare(checkpoints[-1])
        turns = [(ours(checkpoint), bare(checkpoint)) for checkpoint in checkpoints]
    holdlight_read, limit = (
        (median(spent for spent, _ in reads), reads[-1][1]) for reads in zip(*turns, strict=True)
    )
    ratio, mine = holdlight_read[0] / limit[0], shown(*holdlight_read)
    row(
        name,
        mine,
        f"bare vLLM {shown(*limit)}",
        f"{ratio:.2f}× its time",
        f"{LIMIT_TARGET}×",
        ratio <= LIMIT_TARGET,
    )
    if not with_peers:
        return {}
    progress(f"{name}: the peers")
    peers = {"lm-evaluation-harness": with_lm_eval(frozen, work.max_tokens, checkpoints[-1])}
    with with_warm_peer("transformers", frozen, work.max_tokens) as generate:
        peers["transformers"] = generate(checkpoints[-1])
    for peer, read in peers.items():
        row(name, mine, f"{peer} {shown(*read)}", f"{read[0] / holdlight_read[0]:.1f}× faster")
    return {"Holdlight": holdlight_read[0]} | {peer: spent for peer, (spent, _) in peers.items()}


def on_a_budget(folder: Path, checkpoints: list[Path], reads: int) -> None:
    frozen = workloads.write_sums(folder / "large.jsonl", 1000)
    progress("1,000 cases in full")
    with with_holdlight(frozen, 14) as read:
        full, _ = read(checkpoints[0])
    progress("1,000 cases at --budget 0.25")
    with with_holdlight(frozen, 14, "--budget", 0.25) as read:
        budgeted = mean(read(checkpoints[turn % len(checkpoints)])[0] for turn in range(reads))
    what, ratio = f"1,000 cases at `--budget 0.25`, mean of the first {reads} reads", full / budgeted
    row(
        what,
        f"{budgeted:.2f} s",
        f"in full {full:.2f} s",
        f"{ratio:.1f}× faster",
        "2.5×",
        ratio >= BUDGET_TARGET,
    )


def on_a_collapse(folder: Path, checkpoints: list[Path]) -> None:
    frozen = workloads.write_sums(folder / "collapse.jsonl", 500)
    [ruined] = workloads.save_nearby_checkpoints(workloads.MODEL, folder / "ruined", 1, update=0.1)
    progress("a collapse on 500 cases")
    with with_holdlight(frozen, 14) as ours, with_warm_peer("vllm", frozen, 14) as bare:
        ours(checkpoints[0])
        held, whole = ours(ruined), bare(ruined)
    ratio = whole[0] / held[0]
    what = "a collapse on 500 cases"
    row(
        what,
        shown(*held),
        f"bare vLLM {shown(*whole)}",
        f"{ratio:.1f}× sooner",
        "3×",
        ratio >= COLLAPSE_TARGET,
    )


def runs_together(folder: Path, cases: int = 32) -> None:
    frozen = workloads.write_sums(folder / "small.jsonl", cases, long_share=0.1)
    adapters = workloads.save_adapters(workloads.MODEL, folder, 4)
    kinds = {
        "prompts": lambda number: {"prompt": f"Be brief. This is the draft of search {number}."},
        "adapters": lambda number: {"source": adapters[number]},
    }
    with sidecar_on(frozen, 64) as address:
        for kind, checkpoint in kinds.items():
            progress(f"four runs' {kind}")
            read_runs(address, checkpoint, 1, together=True)  # vLLM starts again for its first adapter
            in_turn, at_once = (read_runs(address, checkpoint, 4, together=each) for each in (False, True))
            ratio = in_turn / at_once
            figures = f"{at_once:.2f} s", f"in turn {in_turn:.2f} s", f"{ratio:.2f}× the rate"
            row(f"four runs' {kind} on {cases} cases", *figures, "1.5×", ratio >= TOGETHER_TARGET)


def read_runs(address: str, checkpoint: Callable[[int], dict], count: int, *, together: bool) -> float:
    with ExitStack() as stack:
        runs = [stack.enter_context(holdlight.connect(address, run=f"run-{n}")) for n in range(count)]
        for run in runs:
            run.wait(0)
        began = time.perf_counter()
        for number, run in enumerate(runs):
            run.checkpoint(1, **checkpoint(number))
            if not together:
                run.wait(1)
        if any(run.wait(1).score is None for run in runs):
            raise SystemExit("a read failed")
        return time.perf_counter() - began


def eval_command(folder: Path, checkpoints: list[Path]) -> None:
    for cases in (32, 320):
        progress(f"`eval` on {cases} cases")
        frozen = workloads.write_sums(folder / "eval.jsonl", cases)
        with sidecar_on(frozen, 14) as address, holdlight.connect(address, run="beside") as run:

            def read(step: int) -> None:
                run.checkpoint(step, checkpoints[step % len(checkpoints)])
                run.wait(step)

            read(1)
            command = command_seconds([*HOLDLIGHT, "eval", checkpoints[0], "--connect", address], 1)
            own = seconds(lambda: read(3))
        row(
            f"`eval` on a running sidecar, {cases} cases", f"{command:.2f} s", f"a trainer's read {own:.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--checkpoints", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS[1:])
    args = parser.parse_args()
    heading("Checkpoint announced to verdict received")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints = workloads.save_nearby_checkpoints(workloads.MODEL, folder, args.checkpoints)
        os.sync()
        if {"limit", "peers"} & set(args.only):
            times = [one_workload(each, folder, checkpoints, "peers" in args.only) for each in args.workloads]
        for peer, target in TARGETS.items() if "peers" in args.only else ():
            ours, theirs = (sum(each[who] for each in times) for who in ("Holdlight", peer))
            ratio = theirs / ours
            row(
                "all workloads",
                f"{ours:.1f} s",
                f"{peer} {theirs:.1f} s",
                f"{ratio:.1f}× faster",
                f"{target}×",
                ratio >= target,
            )
        if "budget" in args.only:
            on_a_budget(folder, checkpoints, reads=6)
        if "collapse" in args.only:
            on_a_collapse(folder, checkpoints)
        if "together" in args.only:
            runs_together(folder)
        if "eval" in args.only:
            eval_command(folder, checkpoints)


if __name__ == "__main__":
    main()
