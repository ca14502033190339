"""The flags that say how to choose among tied candidates."""

import argparse
import math

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.model import DEFAULTS, TIE_BREAKS, Preferences


def add_preference_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing among a sweep's candidates")
    group.add_argument(
        "--axes",
        default=",".join(TIE_BREAKS),
        metavar="LIST",
        help="what chooses among tied candidates, in order; the rest follow (default: %(default)s)",
    )
    group.add_argument("--input-price", type=float, metavar="PRICE", help="of a million prompt tokens")
    group.add_argument("--output-price", type=float, metavar="PRICE", help="of a million completion tokens")
    group.add_argument(
        "--allow-flagged", action="store_true", help="let a prompt that games the grader be proposed"
    )
    group.add_argument(
        "--minutes-per-case",
        type=float,
        default=DEFAULTS.minutes_per_case,
        metavar="N",
        help="to label a new frozen case (default: %(default)g)",
    )


def preferences(args: argparse.Namespace) -> Preferences:
    given = args.axes.replace(",", " ").lower().split()
    if unknown := [axis for axis in given if axis not in TIE_BREAKS]:
        why = "among tied candidates the score never decides" if unknown[0] == "score" else "it is no axis"
        raise InputError(f"--axes has {unknown[0]!r}, but {why}; choose from {', '.join(TIE_BREAKS)}")
    for name in ("input_price", "output_price", "minutes_per_case"):
        if (value := getattr(args, name)) is not None and not (math.isfinite(value) and 0 <= value < 1e9):
            raise InputError(f"--{name.replace('_', '-')} is {value:g}; give a number from 0 up")
    axes = tuple(dict.fromkeys([*given, *TIE_BREAKS]))
    return Preferences(axes, args.input_price, args.output_price, args.allow_flagged, args.minutes_per_case)


def preference_flags(chosen: Preferences) -> list[str]:
    """Those that make `holdlight ship` choose as the report did."""
    flags = [] if chosen.axes == TIE_BREAKS else ["--axes", ",".join(chosen.axes)]
    for flag, price in (("--input-price", chosen.input_price), ("--output-price", chosen.output_price)):
        flags += [] if price is None else [flag, str(price)]
    return [*flags, "--allow-flagged"] if chosen.allow_flagged else flags
