"""The logs of evaluation harnesses: Inspect's, as JSON or a zipped `.eval`, and lm-evaluation-harness's."""

import json
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import case_id, label, number
from holdlight_sidecar.inputs.json_rows import MAX_DOCUMENT_BYTES, parse_json
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.scores.case_scores import CaseScores, sample_table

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
_CUT_OFF = ("max_tokens", "model_length")
# A sample is one entry, or a folder in which its messages and attachments are lists in several chunks.
_SAMPLE_ENTRY = re.compile(
    r"(?P<sample>samples/.*_epoch_\d+)(?:|/(?P<part>sample|metadata)|/(?P<list>\w+)/(?P<start>\d+))\.json",
    re.DOTALL,
)
_ATTACHMENT = "attachment://"
# Older releases of lm-evaluation-harness do not list their metrics, which are then the keys that are left.
_NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}


@dataclass(frozen=True)
class HarnessOptions:
    """These options say what to take from a harness's log."""

    metric: str | None = None
    filter: str | None = None
    cluster_field: str | None = None
    texts: bool = False
    """Also take each sample's prompt and all that followed it: as text, or as JSON of chat messages."""


@dataclass(frozen=True)
class _Episode:
    """An episode is what is kept of one of Inspect's samples, most of which is its events."""

    row: dict[str, Any]
    marks: dict[str, Any]
    metadata: dict[str, Any] | None
    protocol: dict[str, object]


def read_inspect_zip(path: Path, options: HarnessOptions) -> CaseScores:
    def member(name: str) -> Any:
        if archive.getinfo(name).file_size > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{path}: {name} is past the limit of {MAX_DOCUMENT_BYTES >> 20} MiB; use a score table"
            )
        return parse_json(archive.read(name).decode(), f"{path}, {name}")

    def sample(entries: Mapping[str, re.Match[str]]) -> Any:
        def joined(kind: str) -> list[Any]:
            chunks = sorted(
                (int(entry["start"]), name) for name, entry in entries.items() if entry["list"] == kind
            )
            return [item for _, name in chunks for item in member(name)]

        parts = {entry["part"]: name for name, entry in entries.items() if not entry["list"]}
        if None in parts:
            return member(parts[None])
        whole = member(parts["sample"])
        whole["metadata"] = member(parts["metadata"]) if "metadata" in parts else {}
        if options.texts or _ATTACHMENT in str(whole["input"]):
            pool = joined("messages")
            whole["messages"] = [one for start, end in whole["message_refs"] for one in pool[start:end]]
            whole["attachments"] = {str(index): text for index, text in enumerate(joined("attachments"))}
        return whole

    try:
        with zipfile.ZipFile(path) as archive:
            if "header.json" not in archive.namelist():
                raise InputError(f"{path}: is not a finished Inspect log; wait for the evaluation to end")
            by_sample: dict[str, dict[str, re.Match[str]]] = defaultdict(dict)
            for entry in filter(None, map(_SAMPLE_ENTRY.fullmatch, archive.namelist())):
                by_sample[entry["sample"]][entry[0]] = entry  # A sample that was retried is stored twice.
            return read_inspect(path, member("header.json"), map(sample, by_sample.values()), options)
    except (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: is not a whole Inspect log ({error}); copy it again") from None


def read_inspect(path: Path, header: Any, samples: Iterable[Any], options: HarnessOptions) -> CaseScores:
    try:
        episodes = [_episode(sample, header["eval"].get("model"), options) for sample in samples]
        return _inspect_scores(path, header, episodes, options)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{path}: is not laid out as an Inspect log; give the file as Inspect wrote it"
        ) from None


def read_lm_eval(path: Path, options: HarnessOptions) -> CaseScores:
    """The samples file that --log_samples writes. It has no counts of tokens."""
    records = [record for chunk in read_table(path, ()) for record in chunk.records()]
    chosen = _choose(path, "filter", (_filter(record) for _, record in records), options.filter)
    records = [(place, record) for place, record in records if _filter(record) == chosen]
    first = records[0][1]
    metrics = first.get("metrics") or [key for key in first if key not in _NOT_METRICS and "_hash" not in key]
    metric = _choose(path, "metric", map(str, metrics), options.metric)
    rows, protocols = [], {}
    for place, record in records:
        try:
            if (case := case_id(record.get("doc_id"))) is None:
                raise ValueError("has no doc_id; give the file as the harness wrote it")
            if isinstance(record.get(metric), list | dict):
                raise ValueError(f"{metric} is not one score for each case; choose another --metric")
            cluster = _cluster_of(record.get("doc"), options.cluster_field)
            row = {"case_id": case, "score": number(record.get(metric)), "cluster": cluster}
        except ValueError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        prompt, settings = _request(record.get("arguments"))
        if options.texts:
            # A task that is scored by log-likelihood generates nothing.
            completion = None if settings is None else _first(record.get("resps"))
            row |= {"prompt": as_stored(_first(prompt)), "completion": as_stored(completion)}
        rows.append(row)
        protocols[case] = {
            "question": record.get("doc_hash") or record.get("doc"),
            "answer": record.get("target"),
            "prompt": record.get("prompt_hash"),
            "sampling settings": settings,
        }
    protocol = {"source": "lm-evaluation-harness", "metric": metric, "filter": chosen}
    return CaseScores(f"{path} ({metric}, {chosen})", sample_table(rows), protocol, protocols)


def _inspect_scores(path: Path, header: Any, episodes: list[_Episode], options: HarnessOptions) -> CaseScores:
    if not episodes:
        raise InputError(
            f"{path}: has no samples (its status is {header.get('status')}); run the evaluation to its end, "
            "with samples logged"
        )
    if all(episode.row["fault"] for episode in episodes):
        raise InputError(f"{path}: nothing was scored, since in every sample {episodes[0].row['fault']}")
    metric = _choose(path, "metric", (name for episode in episodes for name in episode.marks), options.metric)
    task, plan = header["eval"], header.get("plan") or {}
    scorer: dict[str, Any] = next(
        (one for one in task.get("scorers") or () if one["name"] == metric.partition(".")[0]), {}
    )
    declared = (
        (one.get("options") or {}).get("cluster") for one in scorer.get("metrics") or () if "name" in one
    )
    cluster_field = options.cluster_field or next(filter(None, declared), None)

    for episode in episodes:
        row, mark = episode.row, episode.marks.get(metric, nan)
        try:
            score = _MARKS[str(mark).upper()] if str(mark).upper() in _MARKS else number(mark)
            row["cluster"] = _cluster_of(episode.metadata, cluster_field)
        except ValueError as error:
            raise InputError(f"{path}, sample {row['case_id']}: {error}") from None
        # Inspect can be told to score an episode that crashed, which says nothing of the model.
        row["fault"] = row["fault"] or ("the scorer gave no score" if score != score else None)
        row["score"] = None if row["fault"] else score
    settings = (task.get("model_generate_config") or {}) | (plan.get("config") or {})
    protocol = {
        "source": "Inspect",
        "task": (task.get("task"), task.get("task_version")),
        "grader": (metric, scorer.get("options") or {}),
        "prompt": [(step.get("solver"), step.get("params")) for step in plan.get("steps") or ()],
        "sampling settings": [settings.get(name) for name in _SAMPLING],
    }
    return CaseScores(
        f"{path} ({task.get('model')}, {metric})",
        sample_table(episode.row for episode in episodes),
        protocol,
        {episode.row["case_id"]: episode.protocol for episode in episodes},
    )


def _episode(sample: dict[str, Any], model: str | None, options: HarnessOptions) -> _Episode:
    attachments = sample.get("attachments") or {}
    asked = _resolved(sample["input"], attachments)
    # A model that grades has its own entry.
    usages = sample.get("model_usage") or {}
    usage = usages.get(model) or (next(iter(usages.values())) if len(usages) == 1 else {})
    replies = (sample.get("output") or {}).get("choices") or [{}]
    row = {
        "case_id": case_id(sample["id"]),
        "prompt_tokens": usage.get("input_tokens"),
        "tokens": usage.get("output_tokens"),
        "finish_reason": "length"
        if sample.get("limit") or replies[0].get("stop_reason") in _CUT_OFF
        else "stop",
        "fault": _fault(sample),
    }
    if options.texts:
        messages = _resolved(sample.get("messages") or [], attachments)
        generated = (
            at
            for at, one in enumerate(messages)
            if one["role"] == "assistant" and one.get("source") != "input"
        )
        start = next(generated, len(messages))
        row["prompt"] = as_stored(_plain_messages(messages[:start] or asked))
        row["completion"] = as_stored(_plain_messages(messages[start:]))
    # Without the messages' ids, which are new in every evaluation.
    question = (
        [(turn.get("role"), turn.get("content")) for turn in asked] if isinstance(asked, list) else asked
    )
    protocol = {"question": (question, sample.get("choices")), "answer": sample.get("target")}
    return _Episode(row, dict(_marks(sample)), sample.get("metadata"), protocol)


def _fault(sample: dict[str, Any]) -> str | None:
    """Why the harness could not finish an episode. The error's text is left out: it may quote the case."""
    if error := sample.get("error"):
        kind = re.match(r"[A-Z]\w*(?=\()", str(error.get("message")))
        return f"the episode failed with {kind[0]}" if kind else "the episode failed"
    return "an operator ended the episode" if (sample.get("limit") or {}).get("type") == "operator" else None


def _marks(sample: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for scorer, score in (sample.get("scores") or {}).items():
        if isinstance(score.get("value"), dict):
            yield from ((f"{scorer}.{key}", value) for key, value in score["value"].items())
        else:
            yield scorer, score.get("value")


def _resolved(value: Any, attachments: Mapping[str, str]) -> Any:
    """With long texts, which Inspect stores once and refers to, back in their places."""
    if isinstance(value, dict):
        return {key: _resolved(inner, attachments) for key, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(inner, attachments) for inner in value]
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT), value)
    return value


def _plain_messages(messages: Any) -> Any:
    """Inspect's messages as chat messages whose content is text, without its own ids."""
    if not isinstance(messages, list):
        return messages
    plain = []
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        texts = (part.get("text", f"[{part['type']}]") for part in parts if part["type"] != "reasoning")
        more = {
            "reasoning": "\n".join(part["reasoning"] for part in parts if part["type"] == "reasoning"),
            "tool_calls": [
                {"function": {"name": call["function"], "arguments": call.get("arguments")}}
                for call in message.get("tool_calls") or ()
            ],
            "name": message.get("function"),
            "error": (message.get("error") or {}).get("message"),
        }
        plain.append(
            {"role": message["role"], "content": "\n".join(texts)}
            | {key: one for key, one in more.items() if one}
        )
    return plain


def as_stored(value: Any) -> str | None:
    """As text that a log can hold, which half of a surrogate pair is not."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=float)
    return text.encode(errors="replace").decode()


def _filter(record: dict[str, Any]) -> str:
    return str(record.get("filter") or "none")


def _request(arguments: Any) -> tuple[Any, dict[str, Any] | None]:
    """The prompt of a document's first request, and its sampling settings if it generates."""
    request = arguments.get("gen_args_0") if isinstance(arguments, dict) else None
    request = request if isinstance(request, dict) else {}
    settings = request.get("arg_1")  # Text there is a log-likelihood's option.
    return request.get("arg_0"), settings if isinstance(settings, dict) else None


def _first(value: Any) -> Any:
    """The text inside the lists that lm-evaluation-harness wraps it in. Chat messages stay a list."""
    while value and isinstance(value, list) and not isinstance(value[0], dict):
        value = value[0]
    return value


def _choose(path: Path, what: str, offered: Iterable[str], asked: str | None) -> str:
    """The one that was asked for, else the only one."""
    names = list(dict.fromkeys(offered))
    if asked in names or (asked is None and len(names) == 1):
        return asked or names[0]
    if not names:
        raise InputError(f"{path}: has no {what}, so nothing was scored; score its samples first")
    problem = f"has no {what} {asked!r}" if asked else f"has more than one {what}"
    raise InputError(f"{path}: {problem}; choose {' or '.join(names)} with --{what}")


def _cluster_of(fields: dict[str, Any] | None, name: str | None) -> str | None:
    if name and name not in (fields or {}):
        raise ValueError(f"has no field {name!r} to cluster by; correct --cluster-field")
    return label(fields[name]) if name and fields else None
