"""The samples file that lm-evaluation-harness writes with --log_samples."""

from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import label, number
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.scores.harness import HarnessOptions, choose, cluster_of
from holdlight_sidecar.scores.scored import Scored, mean_by_case

# Older releases do not list their metrics, which are then the keys that are left.
_NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}


def read_lm_eval(path: Path, options: HarnessOptions) -> Scored:
    rows = [row for chunk in read_table(path, ()) for row in chunk.records()]
    chosen = choose(path, "filter", (_filter(row) for _, row in rows), options.filter)
    rows = [(place, row) for place, row in rows if _filter(row) == chosen]
    first = rows[0][1]
    metrics = first.get("metrics") or [key for key in first if key not in _NOT_METRICS and "_hash" not in key]
    metric = choose(path, "metric", map(str, metrics), options.metric)
    samples, clusters, protocols = [], {}, {}
    for place, row in rows:
        try:
            case = label(row.get("doc_id"))
            if case is None:
                raise ValueError("has no doc_id; give the file as the harness wrote it")
            if isinstance(row.get(metric), list | dict):
                raise ValueError(f"{metric} is not one score for each case; choose another --metric")
            samples.append((case, number(row.get(metric))))
            clusters[case] = cluster_of(row.get("doc"), options.cluster_field)
        except ValueError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        protocols[case] = {
            "question": row.get("doc_hash") or row.get("doc"),
            "answer": row.get("target"),
            "prompt": row.get("prompt_hash"),
            "sampling settings": _sampling(row.get("arguments")),
        }
    protocol = {"source": "lm-evaluation-harness", "metric": metric, "filter": chosen}
    return Scored(f"{path} ({metric}, {chosen})", mean_by_case(samples), clusters, protocol, protocols)


def _filter(row: dict[str, Any]) -> str:
    return str(row.get("filter") or "none")


def _sampling(arguments: Any) -> object:
    request = arguments.get("gen_args_0") if isinstance(arguments, dict) else None
    settings = request.get("arg_1") if isinstance(request, dict) else None
    return settings if isinstance(settings, dict) else None  # Text there is a log-likelihood's option.
