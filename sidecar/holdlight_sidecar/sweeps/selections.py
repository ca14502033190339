"""A choice made on frozen scores, as the ledger records it."""

import hashlib
from collections.abc import Sequence

import numpy as np

from holdlight.v1.events_pb2 import Event
from holdlight.v1.sweeps_pb2 import Selection
from holdlight_sidecar.stats.optimism import in_contention, noise_among
from holdlight_sidecar.sweeps.contenders import Field, artefact
from holdlight_sidecar.sweeps.model import Candidate


def option_key(candidate: Candidate) -> str:
    """The same for the same prompt or weights, in any sweep: on fixed cases they have the same luck."""
    if candidate.prompt is None and not candidate.weights_digest:
        return f"{candidate.run_id}@{candidate.step}"
    return _digest(repr(artefact(candidate)))


def contention(field: Field, *, with_baseline: bool = False) -> tuple[list[str], float]:
    """The candidates that luck could have put first, and the noise among them."""
    rivals = [each for each in field.contenders if not field.is_baseline(each)]
    if field.baseline and len(rivals) < 2:
        rivals.append(field.baseline)
    if not rivals:
        return [], 0.0
    merits = np.array([each.merit for each in rivals])
    close = in_contention(np.nanmean(merits, axis=1), noise_among(merits, field.cases.clusters))
    reads = list(merits[close])
    if with_baseline and field.baseline and field.baseline not in rivals:
        reads.append(field.baseline.merit)
    noise = noise_among(np.array(reads), field.cases.clusters)
    return [option_key(rivals[each].first) for each in close], noise


def selection_event(selection: Selection, set_key: str | int, identity: Sequence[str]) -> Event:
    """Numbered under its identity, so that the log stores it once however often the choice is repeated."""
    event = Event(sender=f"selection {_digest(repr([selection.sweep, set_key, *identity]))}", number=1)
    event.selection_made.CopyFrom(selection)
    if isinstance(set_key, str):
        event.selection_made.frozen_set = set_key
    else:
        event.selection_made.read_id = set_key
    return event


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
