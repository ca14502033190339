"""Inspect logs, as JSON or as a zipped `.eval`."""

import sys
import zlib
from collections.abc import Iterable, Iterator
from math import nan
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import number
from holdlight_sidecar.inputs.json_rows import MAX_DOCUMENT_BYTES, parse_json
from holdlight_sidecar.scores.harness import HarnessOptions, choose, cluster_of
from holdlight_sidecar.scores.scored import Scored, mean_by_case

# Current Inspect compresses with Zstandard, which zipfile reads from Python 3.14 on.
if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_MARKS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "YES": 1.0, "NO": 0.0}
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "stop_seqs",
    "frequency_penalty",
    "presence_penalty",
)
_KEPT = ("id", "input", "choices", "target", "scores", "metadata")


def read_inspect_zip(path: Path, options: HarnessOptions) -> Scored:
    def member(name: str) -> Any:
        if archive.getinfo(name).file_size > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{path}: {name} is past the limit of {MAX_DOCUMENT_BYTES >> 20} MiB; use a score table"
            )
        return parse_json(archive.read(name).decode(), f"{path}, {name}")

    try:
        with zipfile.ZipFile(path) as archive:
            names = dict.fromkeys(archive.namelist())  # A sample that was retried is stored twice.
            if "header.json" not in names:
                raise InputError(f"{path}: is not a finished Inspect log; wait for the evaluation to end")
            samples = (
                member(name) for name in names if name.startswith("samples/") and name.endswith(".json")
            )
            return read_inspect(path, member("header.json"), samples, options)
    except (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: is not a whole Inspect log ({error}); copy it again") from None


def read_inspect(path: Path, header: Any, samples: Iterable[Any], options: HarnessOptions) -> Scored:
    try:
        return _read(path, header, [{key: sample.get(key) for key in _KEPT} for sample in samples], options)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{path}: is not laid out as an Inspect log; give the file as Inspect wrote it"
        ) from None


def _read(path: Path, header: Any, samples: list[dict[str, Any]], options: HarnessOptions) -> Scored:
    if not samples:
        raise InputError(
            f"{path}: has no samples (its status is {header.get('status')}); run the evaluation to its end, "
            "with samples logged"
        )
    values = [dict(_values(sample)) for sample in samples]
    metric = choose(path, "metric", (name for scores in values for name in scores), options.metric)
    task, plan = header["eval"], header.get("plan") or {}
    scorer: dict[str, Any] = next(
        (one for one in task.get("scorers") or () if one["name"] == metric.partition(".")[0]), {}
    )
    declared = (
        (one.get("options") or {}).get("cluster") for one in scorer.get("metrics") or () if "name" in one
    )
    cluster_field = options.cluster_field or next(filter(None, declared), None)

    scores, clusters, protocols = [], {}, {}
    for sample, value in zip(samples, values, strict=True):
        case, mark = str(sample["id"]), value.get(metric, nan)
        try:
            scores.append((case, _MARKS[str(mark).upper()] if str(mark).upper() in _MARKS else number(mark)))
            clusters[case] = cluster_of(sample["metadata"], cluster_field)
        except ValueError as error:
            raise InputError(f"{path}, sample {case}: {error}") from None
        protocols[case] = {
            "question": (_question(sample["input"]), sample["choices"]),
            "answer": sample["target"],
        }
    settings = (task.get("model_generate_config") or {}) | (plan.get("config") or {})
    protocol = {
        "source": "Inspect",
        "task": (task.get("task"), task.get("task_version")),
        "grader": (metric, scorer.get("options") or {}),
        "prompt": [(step.get("solver"), step.get("params")) for step in plan.get("steps") or ()],
        "sampling settings": [settings.get(name) for name in _SAMPLING],
    }
    return Scored(
        f"{path} ({task.get('model')}, {metric})", mean_by_case(scores), clusters, protocol, protocols
    )


def _values(sample: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for scorer, score in (sample["scores"] or {}).items():
        if isinstance(score.get("value"), dict):
            yield from ((f"{scorer}.{key}", value) for key, value in score["value"].items())
        else:
            yield scorer, score.get("value")


def _question(given: Any) -> object:
    """Without the messages' ids, which are new in every evaluation."""
    return [(turn.get("role"), turn.get("content")) for turn in given] if isinstance(given, list) else given
