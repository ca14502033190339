"""What TensorBoard, Trackio and W&B have stored of a one-set run: each figure's value by step."""

import json
import re
from collections import defaultdict
from fnmatch import fnmatch

FIGURE = re.compile(r"(?:train/)?holdlight/[^/]+/(\w+)")


def plotted(folder, trackio_axis, project="huggingface"):
    assert (folder / f"trackio/{project}.db").exists()
    points = {
        "tensorboard": _tensorboard(folder / "tensorboard"),
        "trackio": _trackio(project, trackio_axis),
        "wandb": _wandb(folder / "wandb"),
    }
    curves = {dashboard: defaultdict(dict) for dashboard in points}
    for dashboard, stored in points.items():
        for name, step, value in stored:
            curves[dashboard][FIGURE.fullmatch(name)[1]][step] = value
    return curves


def _tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    for name in filter(FIGURE.fullmatch, events.Tags()["scalars"]):
        yield from ((name, each.step, each.value) for each in events.Scalars(name))


def _trackio(project, axis):
    from trackio.sqlite_storage import SQLiteStorage

    [run] = SQLiteStorage.get_runs(project)
    for row in SQLiteStorage.get_logs(project, run):
        yield from ((name, row[axis], row[name]) for name in filter(FIGURE.fullmatch, row))


def _wandb(folder):
    """Each value goes on the axis that was defined for it, as in W&B's charts."""
    import wandb

    wandb.finish()
    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    axes = {}
    for record in _wandb_records(file.read_bytes()):
        if record.metric.step_metric:
            axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        row = {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
        }
        for name in filter(FIGURE.fullmatch, row):
            axis = axes.get(name) or next(axis for pattern, axis in axes.items() if fnmatch(name, pattern))
            yield name, row[axis], row[name]


def _wandb_records(data):
    """The file is a LevelDB log: fragments with 7-byte headers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    place, whole = 7, b""
    while place + 7 <= len(data):
        if (left := -place % 2**15) < 7:
            place += left
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        whole += data[place + 7 : end]
        if data[place + 6] in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(whole)
            whole = b""
        place = end
