"""The `holdlight` command. A command's module is imported only when it runs, so help is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.text import printable

COMMANDS_BY_JOB = {
    "Get ready": {
        "demo": "watch a GRPO run hack its reward and get stopped",
        "frozen": "show how a frozen set will be understood",
        "grade": "mark saved completions, and show the answer found in each",
        "check": "try the model, the sets and their graders before a long run",
    },
    "Read checkpoints": {
        "serve": "run the sidecar",
        "follow": "announce the checkpoints that a trainer saves in a folder",
        "submit": "send a harness's log or a score table as a read of a run",
        "eval": "read one checkpoint or adapter, and compare it with another",
    },
    "Look after runs": {
        "status": "show the state of each run",
        "watch": "follow runs in the terminal, live or from a finished log",
        "why": "say what changed in the rollouts, when, and what it costs",
        "report": "write up a run or a sweep as text, Markdown, JSON or HTML",
        "ack": "acknowledge a hold and reset the reference",
        "runs": "end or hide runs, and free the disk of kept checkpoints",
        "log": "query, export, verify, archive or recover the event log",
    },
    "Choose what ships": {
        "sweep": "run a trainer once for each seed, and report on the winners",
        "compare": "compare two reads case by case, or two groups of seeds",
        "inventory": "list the rules that winning prompts share, and draft a prompt",
        "enter": "read a prompt of your own and add it to a sweep",
        "rate": "record who wrote a candidate and how easy it is to edit",
        "ship": "record which candidate or checkpoint ships",
        "export": "write a checkpoint as a model that transformers and vLLM load",
    },
    "Plan an evaluation": {
        "power": "work out the cases needed to resolve a difference",
        "noise": "split a read's noise between grader, sampling and cases",
        "replay": "run the hold rule over recorded scores",
    },
}
COMMANDS = {name: summary for group in COMMANDS_BY_JOB.values() for name, summary in group.items()}
_USE_PANDAS = frozenset({"datasets", "transformers", "ray"})


def top_parser() -> argparse.ArgumentParser:
    """The parser of the first word."""
    groups = (
        "\n".join([f"{job}:", *(f"    {name:11}{summary}" for name, summary in group.items())])
        for job, group in COMMANDS_BY_JOB.items()
    )
    parser = argparse.ArgumentParser(
        prog="holdlight",
        usage="holdlight COMMAND [options]",
        description="\n\n".join(["Score a trainer's checkpoints on frozen sets while it trains.", *groups]),
        epilog="`holdlight COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    parser.add_argument("command", nargs="?", metavar="COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    return parser


def command_parser(name: str) -> argparse.ArgumentParser:
    """The parser of the words after a command's name. This imports the command."""
    summary = COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"holdlight {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        formatter_class=partial(argparse.HelpFormatter, max_help_position=28),
    )
    import_module(f"holdlight_sidecar.cli.{name}").add_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # The process is ours.
        sys.meta_path.insert(0, WithoutPandas())
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Plots have characters that Latin-1 lacks.
    words = list(sys.argv[1:] if argv is None else argv)
    parser = top_parser()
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
    try:
        return command.run(command_parser(name).parse_args(words[1:])) or 0
    except InputError as error:
        print(f"holdlight: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader of our output left, as `head` does; spare it a second error at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


class WithoutPandas:
    """For `sys.meta_path`."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas" and _USE_PANDAS.isdisjoint(sys.modules):
            raise ModuleNotFoundError(name=name)
