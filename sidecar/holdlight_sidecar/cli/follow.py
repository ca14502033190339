"""`holdlight follow DIR`: attach to a trainer with no change to its code."""

import argparse
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from holdlight.channel import default_address, split_address
from holdlight.integrations.weight_files import find_weights
from holdlight.run import MAX_NAME_CHARACTERS, model_name
from holdlight.sweep import place_in_sweep
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.cli.output import console, print_json
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.folder import TrainerFolder
from holdlight_sidecar.follow.follower import Follower
from holdlight_sidecar.follow.notes import Notes
from holdlight_sidecar.follow.processes import HoldCommand, Trainer
from holdlight_sidecar.text import printable

_LINES = {
    "following": "Following {path} as the run {run}.",
    "rollouts": "step {step}: {count} rollouts",
    "checkpoint": "step {step}: checkpoint {path}",
    "resumed": "The trainer went back to step {step}, as {path} shows. This is a new attempt.",
    "verdict": "step {step}: {state}. {headline}\n  {summary}",
}

log = logging.getLogger("holdlight")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [options] [-- TRAINER ...]"
    parser.add_argument("folder", type=Path, metavar="DIR", help="where the trainer saves its checkpoints")
    trainer = parser.add_argument(
        "trainer", nargs=argparse.PARSER, metavar="TRAINER", help="a command to run; its exit ends the run"
    )
    trainer.required = False
    parser.add_argument("--connect", metavar="ADDR", help="the sidecar (default: as for the client)")
    parser.add_argument("--run", help="the run's name (default: the folder's)")
    parser.add_argument("--seed", type=int, help="the trainer's seed")
    parser.add_argument("--sweep", help="the sweep that the run belongs to")
    parser.add_argument("--group", help="the method that the run is one seed of")
    parser.add_argument("--model", help="the starting model, so that a sidecar with another refuses the run")
    parser.add_argument("--rollouts", type=Path, metavar="DIR", help="default: DIR and DIR/rollouts")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="read checkpoints N steps apart")
    parser.add_argument("--once", action="store_true", help="training is over: read what is there, and exit")
    parser.add_argument("--new", action="store_true", help="start a new run, and send everything again")
    parser.add_argument("--on-hold", metavar="COMMAND", help="run this when a hold begins")
    parser.add_argument("--on-stop", metavar="COMMAND", help="run this when a hold becomes a stop")
    parser.add_argument("--stop-on-hold", action="store_true", help="send TRAINER a SIGTERM on a stop")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each event")


def run(args: argparse.Namespace) -> int:
    def say(event: str, **facts: Any) -> None:
        if args.json:
            print_json({"event": event, **facts})
            sys.stdout.flush()
        else:
            console.print(printable(_LINES[event].format(**facts)))

    folder = TrainerFolder(*(path and path.expanduser().resolve() for path in (args.folder, args.rollouts)))
    address, info = _destination(args, folder.path)
    has_checkpoints = any(found.saved for found in folder.scan())
    _check(args, folder, has_checkpoints)
    trainer = Trainer(args.trainer[args.trainer[0] == "--" :]) if args.trainer else None
    on_hold = HoldCommand("--on-hold", args.on_hold) if args.on_hold is not None else None
    on_stop = HoldCommand("--on-stop", args.on_stop) if args.on_stop is not None else None
    log.addFilter(_made_printable)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    identity = [str(folder.path), address, info.SerializeToString().hex()]
    with Notes(identity, new=args.new, has_checkpoints=has_checkpoints) as notes:
        say("following", path=str(folder.path), run=info.name, run_id=notes.run_id)
        commands = on_hold, on_stop, args.stop_on_hold
        follower = Follower(folder, address, info, notes, say, args.every, args.once, trainer, *commands)
        try:
            follower.run()
        except Exception as error:
            if trainer and not trainer.has_exited():
                log.error("holdlight: %s; training goes on unwatched", error)
                trainer.exit_code()
            raise
        finally:
            for command in filter(None, (on_hold, on_stop)):
                command.wait()
        if trainer and not notes.progress.latest("checkpoint"):
            log.warning("holdlight: %s", _no_checkpoints(folder.path))
    if (verdict := follower.verdict).unguarded:
        log.error("holdlight: %s", verdict.headline)
    only_records = verdict.reason == "no_model" and not verdict.sets  # as its operator chose
    return trainer.exit_code() if trainer else int(verdict.unguarded and not only_records)


def _destination(args: argparse.Namespace, folder: Path) -> tuple[str, wire.RunInfo]:
    address, name = args.connect or default_address(), folder.name if args.run is None else args.run
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InputError(f"--run must be a name of 1 to {MAX_NAME_CHARACTERS} characters")
    model = args.model and model_name(args.model)
    try:
        split_address(address)
        str(folder).encode()
        seed, sweep = place_in_sweep(args.seed, args.sweep)
        # A folder says too little of its run for another folder's to be taken for the same one.
        return address, wire.RunInfo(
            name=name, seed=seed, sweep=sweep, group=args.group, model=model, stands_alone=True
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def _check(args: argparse.Namespace, folder: TrainerFolder, has_checkpoints: bool) -> None:
    if args.every < 1:
        raise InputError("--every must be 1 or more")
    if args.once and args.trainer:
        raise InputError("--once is for a finished run; leave it out, or the trainer's command")
    if args.stop_on_hold and not args.trainer:
        raise InputError("--stop-on-hold needs the trainer's command after --; otherwise use --on-stop")
    for path in filter(None, (folder.path, folder.rollouts)):
        if not path.is_dir() and (args.once or path.exists()):
            raise InputError(f"{path}: not a folder")
    if args.trainer or has_checkpoints:
        return
    if find_weights(folder.path):
        raise InputError(f"{folder.path} is one checkpoint; give the folder that the trainer saves them in")
    if args.once and not folder.scan():
        raise InputError(_no_checkpoints(folder.path))
    log.warning("holdlight: so far, %s", _no_checkpoints(folder.path))


def _no_checkpoints(folder: Path) -> str:
    if (folder / "_actor").is_dir():
        return f"{folder} has no Hugging Face checkpoint: start OpenRLHF with --ckpt.save_hf"
    names = "checkpoint-N, global_step_N, global_stepN_hf, step_N or broadcasts/step_N"
    return f"{folder} has no checkpoint named {names}"


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True
