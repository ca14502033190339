"""A read from a file: a score table, lm-evaluation-harness samples or an Inspect log."""

import re
from functools import cached_property
from os.path import isfile
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.json_rows import has_json_lines, read_document
from holdlight_sidecar.inputs.table import explained, read_table
from holdlight_sidecar.scores.harness import HarnessOptions
from holdlight_sidecar.scores.inspect_log import read_inspect, read_inspect_zip
from holdlight_sidecar.scores.lm_eval import read_lm_eval
from holdlight_sidecar.scores.scored import Scored
from holdlight_sidecar.scores.table import ScoreTable, load_scores


class ReadsFile:
    """Parsed once, however many reads are taken from it."""

    def __init__(self, path: Path, options: HarnessOptions) -> None:
        self._path, self._options = path, options

    def read(self, run: str | None = None, step: int | None = None) -> Scored:
        """A table's only run and that run's last step, unless they are named."""
        if isinstance(self._content, ScoreTable):
            return self._from_table(self._content, run, step)
        if run is not None or step is not None:
            raise InputError(f"{self._path}: holds one read; give it without a run or a step")
        return self._content

    @cached_property
    def _content(self) -> Scored | ScoreTable:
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
        return load_scores(path)

    def _from_table(self, table: ScoreTable, name: str | None, step: int | None) -> Scored:
        if name is None and len(table.names) > 1:
            raise InputError(
                f"{self._path}: has {len(table.names)} runs; name one as {self._path}:RUN, "
                f"from {', '.join(table.names[:30])}"
            )
        run = table.run(name or table.names[0])
        if self._options.cluster_field and not run.clusters:
            raise InputError(
                f"{self._path}: --cluster-field is not for score tables; add a column named cluster"
            )
        steps = run.steps.tolist()
        if step is not None and step not in steps:
            nearest = sorted(sorted(steps, key=lambda one: abs(one - step))[:10])
            raise InputError(f"{self._path}: run {run.name} has no step {step}; the nearest are {nearest}")
        read = -1 if step is None else steps.index(step)
        cells = zip(run.case_ids, run.scores[read].tolist(), run.samples[read].tolist(), strict=True)
        return Scored(
            name=f"{self._path}"
            + f":{run.name}" * (len(table.names) > 1)
            + f"@{steps[read]}" * (len(steps) > 1),
            scores={case: score for case, score, samples in cells if samples},
            clusters=dict(zip(run.case_ids, run.clusters, strict=True)) if run.clusters else {},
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
