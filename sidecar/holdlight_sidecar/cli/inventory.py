"""`holdlight inventory`: the rules that winning prompts share, and the model that may split them."""

import argparse
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from holdlight_sidecar.cli import arguments
from holdlight_sidecar.cli.flags import add_flags, given
from holdlight_sidecar.cli.output import console, print_json, progress_bar
from holdlight_sidecar.config import PREFIX, read_config
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.text_file import read_text
from holdlight_sidecar.launch.sidecar import ServeSettings
from holdlight_sidecar.reports.document import Document
from holdlight_sidecar.reports.formats import json_format, terminal
from holdlight_sidecar.reports.inventory import draft_section, inventory_sections
from holdlight_sidecar.scores.prompt_table import PromptRow, load_prompts
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.settings import Settings, load_settings
from holdlight_sidecar.sweeps.inventory.breakdown import Incapable, break_down
from holdlight_sidecar.sweeps.inventory.cache import forget_breakdown, remember_breakdown
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.model import Breakdown, Inventory
from holdlight_sidecar.sweeps.inventory.shared_rules import draft, identical_groups, take_inventory
from holdlight_sidecar.sweeps.model import Lineage
from holdlight_sidecar.text import counted

_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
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
class Subject:
    """The prompts of one inventory, and where they came from."""

    title: str
    prompts: Mapping[str, str]
    baseline: str | None = None
    others: Mapping[str, str] = field(default_factory=dict)
    """Prompts that are checked for flags but cast no vote, such as those a person entered."""
    sweep: str | None = None
    lineage: Lineage | None = None
    where: Sequence[str] = ()
    """The flags that reach its log."""
    notes: Sequence[str] = ()

    @property
    def texts(self) -> list[str]:
        winners = [self.prompts[names[0]] for names in identical_groups(self.prompts)]
        return [*winners, self.baseline] if self.baseline else winners

    @property
    def subtitle(self) -> str:
        names = f"{counted(len(self.prompts), 'winner')}: {', '.join(self.prompts)}."
        return " ".join([names, *self.notes])


def subjects(args: argparse.Namespace) -> list[Subject]:
    """What to take an inventory of: one subject, or one for each task that a table holds."""
    files, table = args.files, args.prompts
    if bool(files) + bool(table) + bool(args.sweep or args.data or args.connect) > 1:
        raise InputError(
            "give prompt files, or --prompts, or a log (--sweep, --data, --connect): one of them"
        )
    tables = [path for path in files if path.suffix.lower() in _TABLES]
    if tables and len(files) > 1:
        raise InputError(f"{tables[0]}: it is read as a table of prompts; give one table, or only text files")
    if table := table or next(iter(tables), None):
        return _from_table(table.expanduser(), args.only or (), args.baseline)
    if args.only:
        raise InputError("--only chooses rows of a table; give --prompts FILE, or leave it out")
    if files:
        return [_from_files(files, args.baseline and Path(args.baseline))]
    if args.baseline:
        raise InputError("--baseline is for prompt files; a sweep in the log has its own")
    return [_from_log(args)]


def _from_files(files: Sequence[Path], baseline: Path | None) -> Subject:
    # `*.txt --baseline start.txt` names the baseline twice.
    winners = [path for path in files if not baseline or path.resolve() != baseline.resolve()] or files
    prompts = {str(path): read_text(path, "prompt") for path in winners}
    return Subject("prompt files", prompts, read_text(baseline, "prompt") if baseline else None)


def _from_table(path: Path, only: Sequence[str], baseline: str | None) -> list[Subject]:
    rows = load_prompts(path)
    starts = [row for row in rows if baseline and baseline in (row.run, f"{row.run}@{row.step}")]
    start = read_text(Path(baseline), "prompt") if baseline and not starts else None
    starts = starts or [row for row in rows if (row.run or "").lower() == "baseline"]
    known = dict.fromkeys(label for row in rows for label in row.labels.values())
    rows = [row for row in rows if row not in starts and set(only) <= set(row.labels.values())]
    if not (winners := [row for row in rows if not row.entered]):
        cure = f"its labels are: {', '.join(list(known)[:20]) or 'none'}" if only else "add one for each run"
        raise InputError(f"{path}: no winner's prompt{' matches --only' if only else ''}; {cure}")
    # A column that names tasks or models repeats its values; one of notes or dates does not.
    uses = Counter(pair for row in winners for pair in row.labels.items())
    keys = [
        key for key in winners[0].labels if all(uses[key, row.labels.get(key, "")] > 1 for row in winners)
    ]
    groups = defaultdict(list)
    for row in winners:
        groups[tuple(row.labels[key] for key in keys)].append(row)

    def fitting(among: Sequence[PromptRow], labels: Sequence[str]) -> list[PromptRow]:
        pairs = list(zip(keys, labels, strict=True))
        return [row for row in among if all(row.labels.get(key, label) == label for key, label in pairs)]

    return [
        Subject(
            title=", ".join(labels) or path.name,
            prompts=_latest(path, group),
            baseline=start
            or next(iter(_latest(path, fitting(starts, labels)).values()), _common_start(group)),
            others=_latest(path, fitting([row for row in rows if row.entered], labels)),
        )
        for labels, group in groups.items()
    ]


def _common_start(rows: Sequence[PromptRow]) -> str | None:
    """The one prompt at step 0, where later steps follow."""
    steps = {row.step or 0 for row in rows}
    first = {row.prompt for row in rows if not row.step}
    return first.pop() if len(steps) > 1 and len(first) == 1 else None


def _latest(path: Path, rows: Sequence[PromptRow]) -> dict[str, str]:
    """Each run's prompt at its last step."""
    chosen: dict[str, PromptRow] = {}
    seeds = Counter(run for run, _ in {(row.run, row.seed) for row in rows})
    for row in sorted(rows, key=lambda row: row.step or 0):
        name = row.run if row.run and seeds[row.run] == 1 else f"{row.run or ''} seed{row.seed}".strip()
        if (earlier := chosen.get(name)) and earlier.step == row.step and earlier.prompt != row.prompt:
            raise InputError(
                f"{path}: {earlier.place} and {row.place} give different prompts for {name}; "
                "tell them apart with a run or step column, or choose rows with --only"
            )
        chosen[name] = row
    return {name: row.prompt for name, row in chosen.items()}


def _from_log(args: argparse.Namespace) -> Subject:
    # Prompt files need none of the statistics, which are slow to import.
    from holdlight_sidecar.sweeps.analysis import analyse
    from holdlight_sidecar.sweeps.conclusion import winning_prompts
    from holdlight_sidecar.sweeps.logged import open_sweep

    with arguments.open_source(args) as source:
        sweep = open_sweep(source, args.sweep).sweep
    prompts, baseline = winning_prompts(analyse(sweep))
    if not prompts:
        raise InputError(
            f"{sweep.name} has no winning prompt that has been read; an inventory is for prompt searches, "
            "and `holdlight report` shows where each seed stands"
        )
    others = {each.name: each.prompt for each in sweep.candidates if each.prompt and each.name not in prompts}
    where = arguments.source_flags(args)
    notes = [f"{each.name} is missing ({each.state})." for each in sweep.missing]
    notes += [f"Checked for flags only: {', '.join(others)}."] if others else []
    return Subject(f"sweep {sweep.name}", prompts, baseline, others, sweep.name, sweep.lineage, where, notes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="a winning prompt, as plain text")
    parser.add_argument("--baseline", metavar="FILE", help="the starting prompt; with a table, also a run")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a table of each run's prompt")
    parser.add_argument("--only", nargs="+", metavar="LABEL", help="the table's rows with these, like a task")
    parser.add_argument("--sweep", metavar="NAME", help="a sweep in the log (default: the latest)")
    arguments.add_source_arguments(parser)
    parser.add_argument("--draft", type=Path, metavar="FILE", help="write the baseline plus the shared rules")
    parser.add_argument("--all", action="store_true", help="show every rule, with its supporting text")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--sentences", action="store_true", help="use no model: sentences serve as rules")
    parser.add_argument("--config", type=Path, help="settings file (default: holdlight.toml, if it exists)")
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in _FIELDS.items()
        if name == "max_tokens" or name not in _OWN_SETTINGS
    }
    purpose = "a model to break the prompts into rules: a name or a folder"
    fields["model"] = str, Field("", description=purpose)
    add_flags(parser, create_model("EngineFlags", **fields))


def run(args: argparse.Namespace) -> None:
    found = subjects(args)
    flags = given(args, EngineSettings) | given(args, SamplingSettings)
    settings = _model_settings(args, flags, in_log=found[0].sweep is not None)
    if args.sentences:
        for subject in found:
            for text in subject.texts:
                forget_breakdown(text)
    inventories = [_take(subject, settings, asked_for=bool(flags)) for subject in found]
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


def _model_settings(args: argparse.Namespace, flags: dict[str, Any], in_log: bool) -> Settings | None:
    """The model to ask. A sweep's endpoint is used unasked: it has seen the prompts, and needs no GPU."""
    first = "--" + min(flags, default="").replace("_", "-")
    if args.sentences and flags:
        raise InputError(f"--sentences uses no model; leave out {first}")
    if args.sentences or not (flags or in_log):
        return None
    config, environment = read_config(args.config), dict(os.environ)

    def named(key: str) -> bool:
        return bool(flags.get(key) or environment.get(PREFIX + key.upper()) or config.get(key))

    if in_log and not args.connect and not named("model"):
        environment = _last_sidecar(arguments.locate(args)[0]) | environment
    if flags and not named("model"):
        raise InputError(f"{first} needs --model, to break the prompts into rules")
    if not (flags or (named("model") and named("endpoint"))):
        return None
    configure_logging(as_json=False)
    # An endpoint that was shut down after the sweep must not hold up an inventory that can do without it.
    patience = {} if flags else {"endpoint_retries": 1}
    return load_settings(_OWN_SETTINGS | patience | flags, environment, args.config)


def _last_sidecar(data: Path) -> dict[str, str]:
    """The engine's settings, as variables, with which `holdlight sweep` last started one on this folder."""
    settings = ServeSettings(data.resolve(), {}, {}, "").as_before().plain
    return {PREFIX + key.upper(): text for key, text in settings.items() if key in _FIELDS}


def _take(subject: Subject, settings: Settings | None, *, asked_for: bool) -> Inventory:
    """Takes the inventory. A model that cannot be used is an error only if a flag asked for it."""
    breakdowns: Mapping[str, Breakdown] | None = None
    note, dropped = "", 0
    if settings:
        try:
            with progress_bar("Breaking prompts into rules") as show:
                breakdowns = break_down(subject.texts, settings, settings.sampling, show)
        except Incapable as failure:
            note, dropped = f"{settings.model} is not capable: {failure}. ", failure.dropped
        except InputError as error:
            if asked_for:
                raise
            note = f"The sweep's model could not be used ({error}). "
        else:
            if not all(remember_breakdown(text, made) for text, made in breakdowns.items()):
                note = "The cache folder cannot be written, so `holdlight report` will use sentences. "
    with progress_bar("Matching rules") as show:
        inventory = take_inventory(subject.prompts, subject.baseline, breakdowns=breakdowns, progress=show)
    others = {name: flags for name, text in subject.others.items() if (flags := find_flags(text))}
    return replace(
        inventory,
        flags={**inventory.flags, **others},
        method=note + inventory.method,
        dropped=inventory.dropped + dropped,
    )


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
            with arguments.whole_file(path, overwrite=False) as file:
                file.write(content)
        elif not (path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == content):
            raise InputError(f"{path}: it exists and may hold your edits; give --draft another name")
    return dict.fromkeys(sharing, str(path))
