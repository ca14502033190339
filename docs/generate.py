"""Writes commands.md and settings.md from the code. Run it, or `make docs`, after a change to a flag."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from holdlight_sidecar.cli.flags import shown_default
from holdlight_sidecar.cli.main import COMMANDS_BY_JOB, command_parser
from holdlight_sidecar.cli.settings import settings_by_topic
from holdlight_sidecar.sets.options import HarnessSettings
from holdlight_sidecar.settings import SetOptions, Settings

NOTICE = "<!-- Written by docs/generate.py. Change the code, and run `make docs`. -->"

COMMANDS_INTRODUCTION = """# Commands

A command that takes `--data DIR` or `--connect ADDR` works on a running sidecar or, unless it needs the
engine, on the log alone. With neither flag it uses the data folder that `serve` would use here, and if there
is none, the client's default address. `RUN` is a run's name, `NAME#2` for its second launch, or its id.
[Formats](formats.md) describes what `--json` prints. Bad input exits with status 2."""

SETTINGS_INTRODUCTION = """# Settings

These are the settings of `holdlight serve`. Flags override variables, which override `holdlight.toml` in the
working folder or `--config FILE`. The setting `max_tokens` is the flag `--max-tokens` and the variable
`HOLDLIGHT_MAX_TOKENS`, and `--no-chat-template` turns `chat_template` off. An unknown name is an error.

A `[sets.NAME]` table can have [its own value](sets.md#several-sets) of each setting that is marked †."""

# The introduction explains these once.
COMMON_FLAGS = ("data", "connect", "config", "json")


def commands_page() -> Iterator[str]:
    yield COMMANDS_INTRODUCTION
    for job, names in COMMANDS_BY_JOB.items():
        yield f"## {job}"
        for name in names:
            parser = command_parser(name)
            yield from describe(parser, parser.description or "")


def describe(parser: argparse.ArgumentParser, summary: str) -> Iterator[str]:
    """A command's section, or one for each of its actions. Settings are named, and have their own page."""
    arguments = parser._actions
    for actions in arguments:
        if isinstance(actions, argparse._SubParsersAction):
            for action in actions._choices_actions:
                job = action.help or ""
                yield from describe(actions.choices[action.dest], f"{job[:1].upper()}{job[1:]}.")
            return
    settings = [each for each in arguments if each.default == argparse.SUPPRESS and each.dest != "help"]
    own = [each for each in arguments if each.default != argparse.SUPPRESS]
    common = [f"`--{each.dest}`" for each in own if each.dest in COMMON_FLAGS]
    if len(settings) == len(Settings.model_fields):
        common.append("every [setting](settings.md)")
    elif settings:
        common.append("some [settings](settings.md)")
    yield f"### {parser.prog}"
    yield f"{summary} It takes {in_a_sentence(common)}." if common else summary
    if rest := [each for each in own if each.dest not in COMMON_FLAGS]:
        yield as_list((spelling(each), (each.help or "") % vars(each)) for each in rest)


def in_a_sentence(items: list[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def spelling(argument: argparse.Action) -> str:
    choices = ",".join(map(str, argument.choices or ()))
    value = argument.metavar or (f"{{{choices}}}" if choices else argument.dest.upper())
    value = " ".join(value) if isinstance(value, tuple) else value
    many = "..." if argument.nargs in ("*", "+", argparse.REMAINDER) else ""
    words = [*argument.option_strings[:1], *([] if argument.nargs == 0 else [value + many])]
    return f"`{' '.join(words)}`"


def settings_page() -> Iterator[str]:
    yield SETTINGS_INTRODUCTION
    for topic, names in settings_by_topic().items():
        yield f"## {topic}"
        yield as_list(setting(name, Settings.model_fields[name]) for name in names)
    yield "## Harness"
    yield "Only a `[sets.NAME]` table takes these. [Agents](agents.md) explains them."
    yield as_list(setting(*each) for each in HarnessSettings.model_fields.items())


def setting(name: str, field: FieldInfo) -> tuple[str, str]:
    mark = "†" if name in SetOptions.model_fields or name == "frozen" else ""
    default = f" (default: {shown})" if (shown := shown_default(field)) else ""
    return f"`{name}`{mark}", f"{field.description}{default}"


def as_list(entries: Iterable[tuple[str, str]]) -> str:
    """A list of names with their meanings. A meaning is plain text, so markup in it is escaped."""
    escaped = ((name, re.sub("([<*])", r"\\\1", meaning)) for name, meaning in entries)
    return "\n".join(f"- {name}: {meaning}" if meaning else f"- {name}" for name, meaning in escaped)


def pages() -> dict[str, str]:
    """Each page's text, by its file's name."""
    parts = {"commands.md": commands_page(), "settings.md": settings_page()}
    return {name: "\n\n".join([NOTICE, *blocks]) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
