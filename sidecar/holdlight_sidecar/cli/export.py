"""`holdlight export` writes a checkpoint as a folder that loads as it is, with a record of its scores."""

import argparse
import json
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from holdlight.fetch import FetchError, fetch_checkpoint
from holdlight.staging import is_url
from holdlight.v1.trainer_pb2 import FetchRequest
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.tensors import read_json
from holdlight_sidecar.checkpoints.weights import Weights, checkpoint_weights, starting_weights
from holdlight_sidecar.cli.arguments import add_source_arguments, locate, open_source
from holdlight_sidecar.cli.output import print_result, progress_bar, progress_console
from holdlight_sidecar.engines.export import set_default_prompt, write_model
from holdlight_sidecar.errors import InputError, ReadFailed
from holdlight_sidecar.recording import record
from holdlight_sidecar.server.narration import configure_logging
from holdlight_sidecar.source import LiveSource, Source
from holdlight_sidecar.sweeps.model import Preferences
from holdlight_sidecar.sweeps.shipping import WORN, Decision, choose, is_intact, score_record
from holdlight_sidecar.text import with_interval

RECORD_FILE, PROMPT_FILE = "holdlight.json", "system_prompt.txt"
FETCH_SECONDS = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidate",
        metavar="RUN@best|last-good|STEP",
        help="a checkpoint, or a run or a sweep's candidate for its winner",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--sweep", metavar="NAME", help="of the candidate (default: the latest)")
    parser.add_argument("--model", help="where the starting model is now (default: as the log names it)")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="for a model that has code of its own"
    )
    parser.add_argument("--allow-flagged", action="store_true", help="export a prompt that games the grader")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the record as one JSON object")


def run(args: argparse.Namespace) -> None:
    target = args.folder.expanduser()
    configure_logging(as_json=False)
    with _whole_folder(target) as folder:
        with open_source(args) as source:
            chosen = Preferences(allow_flagged=args.allow_flagged)
            decision = choose(source, args.candidate, args.sweep, chosen, override=True)
            contents = _write(source, decision, folder, args)
        # A choice that is exported has been made, whether or not it is ever shipped.
        worn = decision.selection is not None and record(*locate(args), decision.selection)
        with open_source(args) as source:
            facts = score_record(source, decision) | contents
        (folder / RECORD_FILE).write_text(json.dumps(facts, indent=2, allow_nan=False) + "\n")
    lines = [f"Wrote {decision.shipment.candidate} to {target}, with its scores in {RECORD_FILE}."]
    for name, read in facts["sets"].items():
        score = "not read" if read["score"] is None else f"{read['score']:.3f}"
        change = with_interval(read["versus_baseline"])
        lines.append(f"  {name}: {score}, {change} on the baseline" if change else f"  {name}: {score}")
    lines += decision.warnings
    if worn:
        lines.append(WORN)
    if facts["system_prompt"]:
        how = "The chat template applies it" if facts["prompt_in_template"] else "Send it with each request"
        lines.append(f"Its prompt is in {PROMPT_FILE}. {how}.")
    if facts["weights"]:
        lines.append(f"To serve it: {shlex.join(['vllm', 'serve', str(target)])}")
    print_result(args.json, facts | {"path": str(target)}, *lines)


@contextmanager
def _whole_folder(target: Path) -> Iterator[Path]:
    """The folder appears only once it is complete."""
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target}: it exists and is not an empty folder; name a new one")
        target.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".holdlight-", dir=target.resolve().parent) as outer:
            (partial := Path(outer, "export")).mkdir()
            yield partial
            partial.replace(target.resolve())
    except OSError as error:
        raise InputError(f"{error.filename or target}: {error.strerror}; nothing was exported") from None


def _write(source: Source, decision: Decision, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Writes the policy, and returns what the folder holds."""
    name, checkpoint, run = decision.shipment.candidate, decision.checkpoint, decision.run
    if checkpoint is None and not decision.is_the_start:
        raise InputError(
            f"{name} has only scores; its trainer announced no checkpoint, and has the only copy"
        )
    if is_url(decision.path):
        raise InputError(f"the sidecar no longer keeps {name}; its trainer saved it at {decision.path}")
    prompt = run.prompt_of(checkpoint) if run else ""
    contents = {"weights": None, "starting_model": None, "system_prompt": PROMPT_FILE if prompt else None}
    if prompt:
        (folder / PROMPT_FILE).write_bytes(prompt.encode())
    # A search on an endpoint, or on submitted scores, has no weights here to go with its prompt.
    if prompt and not (decision.path or args.model) and _model_digest(decision) is None:
        return contents | {"starting_model": decision.state.model or None, "prompt_in_template": False}
    try:
        with _local_copy(source, decision, folder.parent) as saved:
            with progress_console.status("Checking the weights"):
                start, weights = _weights(decision, saved, args)
            with progress_bar("Merging the adapter" if weights.is_adapter else "Writing") as show:
                write_model(start, weights, folder, show)
    except (ReadFailed, FetchError) as error:
        raise InputError(f"{name} cannot be exported: {error}") from None
    kind = "merged adapter" if weights.is_adapter else "full" if saved else "starting model"
    return contents | {
        "weights": kind,
        "starting_model": None if saved and start.folder == saved.resolve() else start.name,
        "prompt_in_template": bool(prompt) and set_default_prompt(folder, prompt),
    }


@contextmanager
def _local_copy(source: Source, decision: Decision, scratch: Path) -> Iterator[Path | None]:
    """The checkpoint's folder, fetched if the sidecar is on another machine. None for the starting model."""
    checkpoint, folder = decision.checkpoint, Path(decision.path)
    if not (decision.path and checkpoint and decision.run):
        yield None
    elif isinstance(source, LiveSource) and not folder.is_dir():
        request = FetchRequest(run_id=decision.run.id, checkpoint_id=checkpoint.id)
        with progress_console.status("Fetching the checkpoint"):
            fetch_checkpoint(source.address, request, scratch / "fetched", FETCH_SECONDS)
        yield scratch / "fetched"
    else:
        yield folder
        if not is_intact(folder, checkpoint):
            raise InputError(f"{folder}: its files changed or went during the export; nothing was exported")


def _model_digest(decision: Decision) -> str | None:
    """Returns the digest of the starting model under which a local engine read the run, if one did."""
    protocol = decision.protocol
    return protocol.model_digest if protocol and not protocol.engine.startswith("endpoint") else None


def _models(decision: Decision, args: argparse.Namespace, saved: Path | None) -> list[str]:
    """The names under which the starting model may be found."""
    if args.model:
        return [args.model]
    adapted = read_json(saved / "adapter_config.json").get("base_model_name_or_path") if saved else None
    own = decision.run.info.model if decision.run else ""
    logged = decision.state.model if decision.protocol else ""
    return list(dict.fromkeys(filter(None, [logged, own, adapted])))


def _weights(
    decision: Decision, saved: Path | None, args: argparse.Namespace
) -> tuple[StartingModel, Weights]:
    """The weights, and the model whose description and tokenizer they were scored with."""
    is_whole = saved is not None and not (saved / "adapter_model.safetensors").exists()
    # No engine has compared such a save with a starting model, so its own description stands.
    if saved and is_whole and not (decision.protocol or args.model) and (saved / "tokenizer.json").exists():
        with suppress(InputError):
            start = StartingModel(str(saved), with_code=args.trust_remote_code)
            return start, starting_weights(start)
    problems = []
    for name in _models(decision, args, saved):
        try:
            start = StartingModel(name, with_code=args.trust_remote_code)
        except InputError as error:
            problems.append(str(error).removeprefix("--model "))
            continue
        if _model_digest(decision) in (None, start.digest):
            return start, checkpoint_weights(start, saved) if saved else starting_weights(start)
        problems.append(f"{name} has other weights than the model that it was read with")
    raise InputError(
        f"{decision.shipment.candidate} needs its starting model"
        f" ({'; '.join(problems) or 'the log names none'}); give its name or folder with --model"
    )
