"""The `holdlight-train` command. Torch is imported only once the settings are good."""

import argparse
import os
import sys
import tomllib
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import ValidationError

from holdlight_trainer.errors import InputError
from holdlight_trainer.events import event_log
from holdlight_trainer.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    try:
        settings, as_json = parse(argv)
        log = event_log(as_json)
        # Huge pages for torch's CPU tensors: faulting in 4 kB pages took a fifth of a step.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        # Whatever a reward function prints must not land among the events.
        with redirect_stdout(sys.stderr):
            from holdlight_trainer.loop import train

            train(settings, log)
    except InputError as error:
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
        print(f"holdlight-train: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def parse(argv: Sequence[str] | None) -> tuple[Settings, bool]:
    """The settings, flags overriding the file, and whether events are wanted as JSON."""
    flags = vars(_parser().parse_args(argv))
    as_json, config = flags.pop("json"), flags.pop("config")
    from_file = _read_toml(config) if config else {}
    try:
        return Settings(**from_file | flags), as_json
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = str(problem["loc"][0]) if problem["loc"] else ""
            place = f"{config}, key {key}" if key in from_file and key not in flags else _flag(key)
            reason = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"].lower()
            problems.append(f"{place}: {reason}" if key else reason.removeprefix("value error, "))
        raise InputError(f"{'; '.join(problems)} (see --help)") from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="holdlight-train",
        usage="%(prog)s --model MODEL --data DATA --reward FUNCTION ... --out FOLDER [options]",
        description="Train a causal language model with GRPO, watched by Holdlight.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", type=Path, help="TOML file of settings; flags override it")
    parser.add_argument("--json", action="store_true", help="print one JSON event a line on stdout")
    for name, field in Settings.model_fields.items():
        shape: dict[str, Any] = {}
        if field.annotation is bool:
            shape = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is Literal:
            shape = {"choices": get_args(field.annotation)}
        elif list in map(get_origin, (field.annotation, *get_args(field.annotation))):
            shape = {"action": "extend", "nargs": "+"}
        default = "" if field.is_required() or field.default is None else f" (default: {field.default})"
        parser.add_argument(
            _flag(name), default=argparse.SUPPRESS, help=f"{field.description}{default}", **shape
        )
    return parser


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as TOML in UTF-8: {error}") from None
