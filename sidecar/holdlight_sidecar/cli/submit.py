"""`holdlight submit`: send a harness's log or a score table to a running sidecar, as one read of a run."""

import argparse
import uuid
from pathlib import Path

from holdlight.run import MAX_NAME_CHARACTERS, Run
from holdlight.v1.trainer_pb2 import RunInfo
from holdlight.verdict import Verdict
from holdlight_sidecar.cli.arguments import add_source_arguments, open_source
from holdlight_sidecar.cli.output import print_result
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log import queries
from holdlight_sidecar.recording import typed
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.scores.files import read_output, split_step
from holdlight_sidecar.scores.harness_logs import HarnessOptions
from holdlight_sidecar.source import LiveSource

SEND_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("read", metavar="RUN@STEP", help="the run, and the step of the policy that was read")
    parser.add_argument(
        "log",
        type=Path,
        metavar="LOG",
        help="an Inspect log, lm-evaluation-harness samples, a score table, or the folder that has one",
    )
    parser.add_argument("--set", help="the set that these scores are of (default: scores)")
    parser.add_argument(
        "--new", action="store_true", help="start a run of this name, with this as its baseline"
    )
    parser.add_argument("--metric", help="the metric or scorer, where the log has several")
    parser.add_argument("--filter", help="the lm-evaluation-harness filter, where the log has several")
    parser.add_argument("--cluster-field", help="field of a harness's doc or metadata that groups cases")
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    name, step = split_step(typed("the run's name", args.read, MAX_NAME_CHARACTERS))
    if step is None:
        raise InputError(f"{args.read}: give the step too, as in {name}@200")
    read = read_output(args.log, HarnessOptions(args.metric, args.filter, args.cluster_field, texts=True))
    with open_source(args) as source:
        if not isinstance(source, LiveSource):
            raise InputError(
                "no sidecar is running on that folder to judge the read; start `holdlight serve`"
            )
        run_id, info = _run_to_join(source, name, new=args.new)
        before = queries.head(source)
        _send(Run(source.address, run_id, info.SerializeToString(), owner=False), step, args.set, read)
        rejections = queries.records_of_kinds(source, "upload_rejected", run_id=run_id)
        if since := [record for record in rejections if record.seq > before]:
            raise InputError(since[-1].event.upload_rejected.reason)
        status = find_run(source.status().runs, run_id)
    verdict, samples = Verdict.from_wire(status.verdict), read.samples.num_rows
    facts = {"run": status.label, "id": run_id, "step": step, "samples": samples, "state": verdict.state}
    stored = f"Stored {samples:,} samples of {len(read.by_case):,} cases as {status.label}@{step}."
    print_result(args.json, facts, stored, verdict.headline, str(verdict))


def _run_to_join(source: LiveSource, name: str, *, new: bool) -> tuple[str, RunInfo]:
    if new:
        return uuid.uuid4().hex, RunInfo(name=name, stands_alone=True)
    runs = source.status().runs
    try:
        found = find_run(runs, name)
    except InputError as error:
        is_known = any(each.info.name == name for each in runs)
        raise InputError(str(error) if is_known else f"{error}. --new starts one") from None
    return found.id, found.info


def _send(handle: Run, step: int, set_name: str | None, read: CaseScores) -> None:
    columns = {
        f"{name}s": read.samples[name].to_pylist()
        for name in ("case_id", "score", "slice", "cluster", "prompt", "completion")
        if name == "score" or read.samples[name].null_count < read.samples.num_rows
    }
    with handle:
        try:
            handle.scores(step, set=set_name, **columns)
        except ValueError as error:
            raise InputError(f"{read.name}: {error}") from None
        if not handle.flush(SEND_SECONDS):
            raise InputError("the sidecar has not taken the read; it is spooled, and is sent when it can be")
