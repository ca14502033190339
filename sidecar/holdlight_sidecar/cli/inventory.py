"""`holdlight inventory`"""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rich.progress import Progress

from holdlight_sidecar.cli.inventory_model import Model, add_model_arguments, chosen_model
from holdlight_sidecar.cli.inventory_subjects import Subject, add_subject_arguments, subjects
from holdlight_sidecar.cli.output import console, print_json, progress_console
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reports.document import Document
from holdlight_sidecar.reports.formats import json_format, terminal
from holdlight_sidecar.reports.inventory import draft_section, inventory_sections
from holdlight_sidecar.reports.whole_file import whole_file
from holdlight_sidecar.sweeps.inventory.asking import Incapable, break_down
from holdlight_sidecar.sweeps.inventory.breakdown import forget, keep
from holdlight_sidecar.sweeps.inventory.draft import draft
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.meaning import Progress as Advance
from holdlight_sidecar.sweeps.inventory.model import Breakdown, Inventory
from holdlight_sidecar.sweeps.inventory.take import take_inventory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_arguments(parser)
    parser.add_argument("--draft", type=Path, metavar="FILE", help="write the baseline plus the shared rules")
    parser.add_argument("--all", action="store_true", help="show every rule, with its supporting text")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    found = subjects(args)
    model = chosen_model(args, in_log=found[0].sweep is not None)
    if args.sentences:
        for subject in found:
            for text in subject.texts:
                forget(text)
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
            if not all(keep(text, made) for text, made in breakdowns.items()):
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
