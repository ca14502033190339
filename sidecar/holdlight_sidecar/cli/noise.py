"""`holdlight noise`: sample one checkpoint again and grade it again, to see where the noise comes from."""

import argparse
import tempfile
from pathlib import Path

from holdlight_sidecar.child import ChildError
from holdlight_sidecar.cli.output import print_json, print_table, progress_bar, say
from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings
from holdlight_sidecar.errors import InputError, ReadFailed
from holdlight_sidecar.reads.sampling import repeated_scores
from holdlight_sidecar.reads.setup import prepare_reading
from holdlight_sidecar.stats.noise import Noise, split_noise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=Path, help="weights or an adapter (default: the starting model)")
    parser.add_argument("--set", help="the frozen set to sample (default: the first)")
    parser.add_argument("--repeats", type=int, default=4, help="samples of each case (default: 4)")
    parser.add_argument("--gradings", type=int, default=3, help="gradings of each sample (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    if not 2 <= min(args.repeats, args.gradings) <= max(args.repeats, args.gradings) <= 100:
        raise InputError("--repeats and --gradings must each be from 2 to 100")
    wanted = args.set or next((name for name, each in settings.for_sets().items() if each.frozen), "")
    if wanted in settings.harnesses or (settings.harnesses and not wanted):
        raise InputError(
            "a harness grades its own episodes, so they cannot be graded again; give a frozen set"
        )
    with (
        tempfile.NamedTemporaryFile(prefix="holdlight-engine-") as output,
        prepare_reading(settings, Path(output.name), only=wanted) as reading,
        progress_bar("sampling", len(reading.sets[0].workload.prompts) * args.repeats) as show,
    ):
        try:
            scores = repeated_scores(
                reading, args.checkpoint, args.repeats, args.gradings, lambda n: show(advance=n)
            )
        except ReadFailed as error:
            raise InputError(f"{args.checkpoint}: {error}") from None
        except ChildError as error:
            raise InputError(f"the engine failed: {error}") from None
    _show(split_noise(scores), reading.sets[0].sampling.samples, args.json)


def _show(noise: Noise, samples: int, as_json: bool) -> None:
    variances = {"grader": noise.grader, "sampling": noise.sampling, "cases": noise.cases}
    standard_error, repeat_error = noise.standard_error(samples=samples), noise.repeat_error(samples=samples)
    if as_json:
        errors = {"standard_error": standard_error, "repeat_error": repeat_error}
        advice = {"remedy": noise.remedy(samples), "advice": noise.advice(samples)}
        print_json({"n": noise.n, "variance": variances, **errors, **advice})
        return
    parts = noise.contributions(samples)
    total = sum(parts.values()) or 1
    rows = (
        [source, f"{variances[source] or 0:.4f}", f"{part / total:.0%}"] for source, part in parts.items()
    )
    print_table(["source", "variance", "share of a read's"], rows)
    say(
        f"\nOn {noise.n:,} cases a read's score has a standard error of {standard_error:.3f},"
        f" and two reads of one checkpoint differ by about {repeat_error:.3f}.",
        noise.advice(samples),
    )
