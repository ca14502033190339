"""Reads from a file: a score table, lm-evaluation-harness samples or an Inspect log."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from os.path import isfile
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import case_id, column_key
from holdlight_sidecar.inputs.json_rows import has_json_lines, read_document
from holdlight_sidecar.inputs.table import explained, read_table
from holdlight_sidecar.scores.case_scores import CaseScores, sample_table
from holdlight_sidecar.scores.harness_logs import (
    HarnessOptions,
    as_stored,
    read_inspect,
    read_inspect_zip,
    read_lm_eval,
)
from holdlight_sidecar.scores.table import ScoreTable, load_score_sets

_LM_EVAL_SAMPLES = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+\.jsonl")
_TEXTS = ("prompt", "completion")
_SCORE_FILES = (
    ["*.eval"],
    ["samples_*.jsonl"],
    ["scores.*"],
    ["*.csv", "*.tsv", "*.parquet", "*.jsonl"],
    ["*.json"],
)


class ScoreFile:
    """A score file is a score table or a harness's log. It is parsed once, however many reads are taken."""

    def __init__(self, path: Path, options: HarnessOptions) -> None:
        self._path, self._options = path, options

    @property
    def runs(self) -> list[str]:
        """The names of a table's runs. A harness's log has none."""
        tables = {} if isinstance(self._content, CaseScores) else self._content
        return list(dict.fromkeys(name for table in tables.values() for name in table.names))

    def read(self, run: str | None = None, step: int | None = None) -> dict[str, CaseScores]:
        """The read of each set, by name, which is "" where the file names none.

        It is of a table's only run and that run's last step, unless they are named.
        """
        if isinstance(self._content, CaseScores):
            if run is not None or step is not None:
                raise InputError(f"{self._path}: holds one read; give it without a run or a step")
            return {"": self._content}
        tables, names = self._content, self.runs
        if run is None and len(names) > 1:
            raise InputError(
                f"{self._path}: has {len(names)} runs; name one as {self._path}:RUN, "
                f"from {', '.join(names[:30])}"
            )
        if (run := run or names[0]) not in names:
            raise InputError(f"{self._path}: has no run {run!r}; choose from {', '.join(names[:30])}")
        if self._options.cluster_field and not any(table.clusters() for table in tables.values()):
            raise InputError(
                f"{self._path}: --cluster-field is not for score tables; add a column named cluster"
            )
        steps = {name: table.steps(run) for name, table in tables.items() if run in table.names}
        every_step = sorted({one for own in steps.values() for one in own})
        if step is not None and step not in every_step:
            nearest = sorted(sorted(every_step, key=lambda one: abs(one - step))[:10])
            raise InputError(f"{self._path}: run {run} has no step {step}; the nearest are {nearest}")
        source = f"{self._path}:{run}" if len(names) > 1 else str(self._path)
        chosen = {
            name: own[-1] if step is None else step for name, own in steps.items() if step in (None, *own)
        }
        return {
            name: replace(
                tables[name].read(run, at), name=f"{source}@{at}" if len(every_step) > 1 else source
            )
            for name, at in chosen.items()
        }

    @cached_property
    def _content(self) -> CaseScores | dict[str, ScoreTable]:
        path, suffix = self._path, self._path.suffix.lower()
        with explained(path):
            if suffix == ".eval":
                return read_inspect_zip(path, self._options)
            if suffix == ".json" and not has_json_lines(path):
                log = read_document(path)
                if isinstance(log, dict) and "eval" in log:
                    return read_inspect(path, log, log.get("samples") or (), self._options)
                if isinstance(log, dict) and {"results", "configs"} <= log.keys():
                    raise InputError(
                        f"{path}: holds lm-evaluation-harness totals only; give the samples_*.jsonl file "
                        "that --log_samples writes"
                    )
        if suffix in (".json", ".jsonl") and {"doc_id", "resps"} <= next(read_table(path, ())).columns.keys():
            return read_lm_eval(path, self._options)
        return load_score_sets(path)


def read_output(path: Path, options: HarnessOptions) -> CaseScores:
    """The one read in a file, or in the folder that a harness wrote.

    lm-evaluation-harness leaves a file for each task of a group. They are joined, with each task a slice.
    """
    files = _score_files(path) if path.is_dir() else [path]
    tasks = [found[1] for file in files if (found := _LM_EVAL_SAMPLES.fullmatch(file.name))]
    if len(files) > 1 and len(set(tasks)) < len(files):
        raise InputError(f"{path}: has several reads, such as {files[0].name} and {files[1].name}; leave one")
    reads = [read for file in files for read in ScoreFile(file, options).read().values()]
    if len(reads) > len(files):
        raise InputError(f"{files[0]}: has several sets; give each a file of its own")
    if len(reads) == 1:
        is_table = not reads[0].protocol
        return _with_texts(reads[0], files[0]) if is_table else reads[0]
    rows = (
        row | {"case_id": f"{task}/{row['case_id']}", "slice": task}
        for task, read in zip(tasks, reads, strict=True)
        for row in read.samples.to_pylist()
    )
    return CaseScores(str(path), sample_table(rows))


def _with_texts(read: CaseScores, table: Path) -> CaseScores:
    """A table's read with its `prompt` and `completion` columns. Refuses a table of several reads."""
    texts: dict[str | None, list[dict[str, str | None]]] = defaultdict(list)
    for chunk in read_table(table, ["case_id", "score", *_TEXTS], known_only=True):
        for _, record in chunk.records():
            cells = {column_key(name): cell for name, cell in record.items()}
            texts[case_id(cells["caseid"])].append({name: as_stored(cells.get(name)) for name in _TEXTS})
    if sum(map(len, texts.values())) > read.samples.num_rows:
        raise InputError(f"{table}: has several steps; give the rows of one")
    rows = (row | texts[row["case_id"]][row["sample"]] for row in read.samples.to_pylist())
    return replace(read, samples=sample_table(rows))


def _score_files(folder: Path) -> list[Path]:
    """Those of the first kind that the folder has, since a harness writes summaries beside its samples."""
    for patterns in _SCORE_FILES:
        if found := sorted(file for pattern in patterns for file in folder.rglob(pattern)):
            return found
    raise InputError(
        f"{folder}: has no Inspect log, lm-evaluation-harness samples or score table; have the harness write"
        " one there"
    )


def split_step(text: str) -> tuple[str, int | None]:
    """`NAME@STEP` or `NAME`."""
    found = re.fullmatch(r"(.+)@(\d{1,18})", text, re.DOTALL)
    return (found[1], int(found[2])) if found else (text, None)


def locate(text: str) -> tuple[Path, str | None, int | None] | None:
    """The file, run and step in `FILE[:RUN][@STEP]`. File and run names may hold `:` and `@` themselves."""
    rest, step = split_step(text)
    colons = [found.start() for found in re.finditer(":", rest)]
    forms = [(text, None, None), (rest, None, step), *((rest[:at], rest[at + 1 :], step) for at in colons)]
    return next(((Path(file), run, step) for file, run, step in forms if isfile(file)), None)
