"""`holdlight power`: the cases that a difference needs, or the difference that some cases resolve."""

import argparse

from holdlight_sidecar.cli.output import print_result
from holdlight_sidecar.stats import power


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sd", type=float, required=True, help="of the per-case differences, as `holdlight compare` gives it"
    )
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--delta", type=float, help="the true difference to resolve")
    goal.add_argument("--cases", type=int, help="the cases that you have")
    parser.add_argument("--alpha", type=float, default=power.ALPHA, help="two-sided (default: %(default)s)")
    parser.add_argument(
        "--power", type=float, default=power.POWER, help="chance of resolving it (default: %(default)s)"
    )
    parser.add_argument(
        "--minutes-per-case",
        type=float,
        default=power.MINUTES_PER_CASE,
        help="time to label one case (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    levels = {"alpha": args.alpha, "power": args.power}
    if args.cases is None:
        cases, delta = power.cases_needed(args.sd, args.delta, **levels), abs(args.delta)
        answer = f"A difference of {delta:g} needs {cases:,} cases"
    else:
        cases, delta = args.cases, power.smallest_difference(args.sd, args.cases, **levels)
        answer = f"{cases:,} cases resolve a difference of {delta:.3g} or more"
    margin = power.margin(args.sd, cases, alpha=args.alpha)
    hours = power.labelling_hours(cases, args.minutes_per_case)
    print_result(
        args.json,
        {"cases": cases, "delta": delta, "margin": margin, "labelling_hours": hours, "sd": args.sd, **levels},
        f"{answer} (sd {args.sd:g}, alpha {args.alpha:g}, power {100 * args.power:g}%).",
        f"Their {100 * (1 - args.alpha):g}% interval is about ±{margin:.2g}.",
        f"Labelling them takes about {hours:,.{0 if hours >= 10 else 1}f} hours "
        f"at {args.minutes_per_case:g} minutes a case.",
    )
