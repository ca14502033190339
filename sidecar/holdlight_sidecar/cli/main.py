"""The `holdlight` command. A command's module is imported only when it runs, so help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from holdlight_sidecar.cli.without_pandas import WithoutPandas
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.text import printable

COMMANDS = {
    "serve": "run the sidecar",
    "demo": "watch a GRPO run hack its reward and get told to hold",
    "check": "try the model, the frozen set and the grader before a long run",
    "follow": "announce the checkpoints that a trainer saves in a folder",
    "submit": "send a harness's log or a score table as a read of a run",
    "status": "show the state of each run",
    "why": "say what changed in the rollouts, when it began, and what it costs",
    "runs": "end a dead run, hide or show a run, and see or free the disk of kept checkpoints",
    "watch": "follow runs in the terminal, live or from a finished log",
    "report": "write a run or a sweep up for the terminal, Markdown, JSON or HTML",
    "sweep": "run a trainer once for each seed, and report on the winners",
    "inventory": "list the rules that winning prompts share, and draft a prompt from them",
    "enter": "read a prompt of your own on the frozen set and add it to a sweep",
    "rate": "record who wrote a candidate and how easy it is to edit",
    "ship": "record which candidate or checkpoint ships",
    "export": "write a checkpoint as a folder that from_pretrained and vllm serve load",
    "eval": "read one checkpoint or adapter on the sets, and pair it with another read",
    "ack": "acknowledge a hold and reset the reference",
    "log": "verify, query or export the event log",
    "frozen": "show how a frozen set will be understood",
    "grade": "mark saved completions, and show the answer found in each",
    "replay": "run the hold rule over recorded scores",
    "compare": "compare two reads case by case, or two groups of seeds",
    "power": "work out the cases needed to resolve a difference",
    "noise": "split the noise between grader, sampling and cases",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is ours.
        sys.meta_path.insert(0, WithoutPandas())
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="holdlight", description="Is the gain still there?")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=job, description=f"{job[0].upper()}{job[1:]}.")
        for name, job in COMMANDS.items()
    }
    first = parser.parse_args(words[:1])
    if first.version:
        print(f"holdlight {import_module('importlib.metadata').version('holdlight')}")
        return 0
    if (name := first.command) is None:
        parser.exit(2, parser.format_help())
    try:
        command = import_module(f"holdlight_sidecar.cli.{name}")
    except ModuleNotFoundError as error:
        extra = "demo" if name == "demo" else "sidecar"
        parser.exit(2, f"holdlight: {error.name} is missing: install Holdlight with its [{extra}] extra\n")
    command.add_arguments(parsers[name])
    try:
        return command.run(parsers[name].parse_args(words[1:])) or 0
    except InputError as error:
        print(f"holdlight: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader of our output left, as `head` does; spare it a second error at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
