"""`holdlight inventory`: the rules that winning prompts share, and the model that may split them."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field, create_model
from rich.progress import Progress

from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.cli.inventory_subjects import Subject, add_subject_arguments, subjects
from holdlight_sidecar.cli.output import console, print_json, progress_console
from holdlight_sidecar.cli.source import locate
from holdlight_sidecar.config import PREFIX, read_config
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.serve_settings import ServeSettings
from holdlight_sidecar.reports.document import Document
from holdlight_sidecar.reports.formats import json_format, terminal
from holdlight_sidecar.reports.inventory import draft_section, inventory_sections
from holdlight_sidecar.reports.whole_file import whole_file
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.settings import load_settings
from holdlight_sidecar.sweeps.inventory.breakdown import Incapable, break_down
from holdlight_sidecar.sweeps.inventory.cache import forget_breakdown, remember_breakdown
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.model import Breakdown, Inventory
from holdlight_sidecar.sweeps.inventory.model import Progress as Advance
from holdlight_sidecar.sweeps.inventory.shared_rules import draft, take_inventory

# How the sidecar samples its frozen set has no bearing on how a model should answer here.
_OWN_SETTINGS = {
    "frozen": "unused",
    "sets": {},
    "pass_at": [],
    "max_tokens": 1024,
    "temperature": 0,
    "top_p": 1,
    "samples": 1,
    "sampling_seed": 0,
    "fresh_seeds": False,
    "stop": [],
    "system_prompt": None,
    "chat_template": True,
}
_FIELDS = EngineSettings.model_fields | SamplingSettings.model_fields


@dataclass(frozen=True)
class Model:
    """The model that breaks prompts into rules, and whether a flag asked for it."""

    settings: EngineSettings
    sampling: SamplingSettings
    asked_for: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser)
    parser.add_argument("--draft", type=Path, metavar="FILE", help="write the baseline plus the shared rules")
    parser.add_argument("--all", action="store_true", help="show every rule, with its supporting text")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    found = subjects(args)
    model = _chosen_model(args, in_log=found[0].sweep is not None)
    if args.sentences:
        for subject in found:
            for text in subject.texts:
                forget_breakdown(text)
    with Progress(console=progress_console, transient=True, disable=not progress_console.is_terminal) as bars:
        inventories = [_take(subject, model, bars) for subject in found]
    drafted = _write_draft(args.draft, found, inventories) if args.draft else {}
    documents = []
    for index, (subject, inventory) in enumerate(zip(found, inventories, strict=True)):
        sweep, lineage, where = subject.sweep, subject.lineage, subject.where
        sections = inventory_sections(inventory, sweep, lineage, where=where, whole=args.all)
        if args.draft:
            sections.append(draft_section(inventory, drafted.get(index), sweep, lineage, where))
        documents.append(Document(f"Inventory of {subject.title}", subject.subtitle, sections))
    if args.json:
        objects = [json.loads(json_format.render(each)) for each in documents]
        print_json(objects[0] if len(objects) == 1 else {"groups": objects})
        return
    for index, document in enumerate(documents):
        console.line(bool(index))
        terminal.show(document, console)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sentences", action="store_true", help="use no model: sentences serve as rules")
    parser.add_argument("--config", type=Path, help="settings file (default: holdlight.toml, if it exists)")
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in _FIELDS.items()
        if name == "max_tokens" or name not in _OWN_SETTINGS
    }
    fields["model"] = (
        str,
        Field("", description="a model to break the prompts into rules: a name or a folder"),
    )
    add_flags(parser, create_model("EngineFlags", **fields))


def _chosen_model(args: argparse.Namespace, in_log: bool) -> Model | None:
    """The model to ask. A sweep's endpoint is used unasked: it has seen the prompts, and needs no GPU."""
    flags = given(args, EngineSettings) | given(args, SamplingSettings)
    first = "--" + min(flags, default="").replace("_", "-")
    if args.sentences and flags:
        raise InputError(f"--sentences uses no model; leave out {first}")
    if args.sentences or not (flags or in_log):
        return None
    config, environment = read_config(args.config), dict(os.environ)

    def named(key: str) -> bool:
        return bool(flags.get(key) or environment.get(PREFIX + key.upper()) or config.get(key))

    if in_log and not args.connect and not named("model"):
        environment = _last_sidecar(locate(args)[0]) | environment
    if flags and not named("model"):
        raise InputError(f"{first} needs --model, to break the prompts into rules")
    if not (flags or (named("model") and named("endpoint"))):
        return None
    configure_logging(as_json=False)
    # An endpoint that was shut down after the sweep must not hold up an inventory that can do without it.
    patience = {} if flags else {"endpoint_retries": 1}
    settings = load_settings(_OWN_SETTINGS | patience | flags, environment, args.config)
    return Model(settings, settings.sampling, bool(flags))


def _last_sidecar(data: Path) -> dict[str, str]:
    """The engine's settings, as variables, with which `holdlight sweep` last started one on this folder."""
    settings = ServeSettings(data.resolve(), {}, {}, "").as_before().plain
    return {PREFIX + key.upper(): text for key, text in settings.items() if key in _FIELDS}


def _take(subject: Subject, model: Model | None, bars: Progress) -> Inventory:
    breakdowns: Mapping[str, Breakdown] | None = None
    note, dropped = "", 0
    if model:
        try:
            breakdowns = break_down(
                subject.texts, model.settings, model.sampling, _bar(bars, "Breaking prompts into rules")
            )
        except Incapable as failure:
            note, dropped = f"{model.settings.model} is not capable: {failure}. ", failure.dropped
        except InputError as error:
            if model.asked_for:
                raise
            note = f"The sweep's model could not be used ({error}). "
        else:
            if not all(remember_breakdown(text, made) for text, made in breakdowns.items()):
                note = "The cache folder cannot be written, so `holdlight report` will use sentences. "
    inventory = take_inventory(
        subject.prompts, subject.baseline, breakdowns=breakdowns, progress=_bar(bars, "Matching rules")
    )
    others = {name: flags for name, text in subject.others.items() if (flags := find_flags(text))}
    return replace(
        inventory,
        flags={**inventory.flags, **others},
        method=note + inventory.method,
        dropped=inventory.dropped + dropped,
    )


def _bar(bars: Progress, title: str) -> Advance:
    task = bars.add_task(title, visible=False)
    return lambda done, total: bars.update(task, completed=done, total=total, visible=True)


def _write_draft(path: Path, found: Sequence[Subject], inventories: Sequence[Inventory]) -> dict[int, str]:
    """The path, by the index of the subject that it was drafted from."""
    sharing = [index for index, inventory in enumerate(inventories) if inventory.convergent]
    if len(sharing) > 1:
        titles = "; ".join(found[index].title for index in sharing)
        raise InputError(f"--draft writes one prompt, and several groups share rules ({titles}); add --only")
    path = path.expanduser()
    for index in sharing:
        content = draft(inventories[index], found[index].baseline).encode(errors="replace")
        if not path.exists():
            with whole_file(path, overwrite=False) as file:
                file.write(content)
        elif not (path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == content):
            raise InputError(f"{path}: it exists and may hold your edits; give --draft another name")
    return dict.fromkeys(sharing, str(path))
