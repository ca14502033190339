"""The prompts that `holdlight inventory` was given: as files, in a table, or in a sweep's log."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from holdlight_sidecar.cli.source import add_source_arguments, open_source
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.text_file import read_text
from holdlight_sidecar.scores.prompt_table import PromptRow, load_prompts
from holdlight_sidecar.sweeps.inventory.shared_rules import identical_groups
from holdlight_sidecar.sweeps.model import Lineage
from holdlight_sidecar.text import counted

_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}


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


def add_subject_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="a winning prompt, as plain text")
    parser.add_argument("--baseline", metavar="FILE", help="the starting prompt; with a table, also a run")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a table of each run's prompt")
    parser.add_argument("--only", nargs="+", metavar="LABEL", help="the table's rows with these, like a task")
    parser.add_argument("--sweep", metavar="NAME", help="a sweep in the log (default: the latest)")
    add_source_arguments(parser)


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
    from holdlight_sidecar.sweeps.logged import open_sweep
    from holdlight_sidecar.sweeps.outcome import winning_prompts

    with open_source(args) as source:
        sweep = open_sweep(source, args.sweep).sweep
    prompts, baseline = winning_prompts(analyse(sweep))
    if not prompts:
        raise InputError(
            f"{sweep.name} has no winning prompt that has been read; an inventory is for prompt searches, "
            "and `holdlight report` shows where each seed stands"
        )
    others = {each.name: each.prompt for each in sweep.candidates if each.prompt and each.name not in prompts}
    where = ["--data", str(args.data)] if args.data else ["--connect", args.connect] if args.connect else []
    notes = [f"{each.name} is missing ({each.state})." for each in sweep.missing]
    notes += [f"Checked for flags only: {', '.join(others)}."] if others else []
    return Subject(f"sweep {sweep.name}", prompts, baseline, others, sweep.name, sweep.lineage, where, notes)
