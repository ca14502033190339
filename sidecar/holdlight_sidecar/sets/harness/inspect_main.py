"""The program that describes or runs an Inspect task: `python inspect_main.py REQUEST.json`.

It may run in another Python environment, so it imports nothing of Holdlight. It writes `description.json`
beside the request, and then, if the request has arguments for `eval`, runs the task.
"""

import hashlib
import importlib
import json
import random
import signal
import sys
from pathlib import Path
from typing import Any

TASK_CHANGED = 3


def main(request_file: Path) -> int:
    request = json.loads(request_file.read_text())
    # Inspect removes its containers on Ctrl-C, and not on SIGTERM.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    import inspect_ai

    _switch_off_plugin_hooks()
    task = _load(request["task"], request["task_args"])
    cases = _choose_cases(task, request["limit"])
    facts = [
        inspect_ai.__version__,
        task.name,
        task.version,
        _sources(task),
        sorted(map(_facts, task.dataset)),
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    request_file.with_name("description.json").write_text(json.dumps({"digest": digest, "cases": cases}))
    if "eval" not in request:
        return 0
    if digest != request["digest"]:
        return TASK_CHANGED
    options = request["eval"]
    if chosen := request.get("only_cases"):
        task.dataset = task.dataset.filter(lambda sample: str(sample.id) in chosen)
    if not (task.config.max_connections or "adaptive_connections" in options):
        options.setdefault("max_connections", 64)  # Inspect's own default is meant for a hosted API.
    [log] = inspect_ai.eval(task, **options)
    if not log.results or log.results.completed_samples < log.results.total_samples:
        _print_an_error(log.location)
    if log.status != "success":
        sys.exit(log.error.message if log.error else f"the evaluation was {log.status}")
    return 0


def _print_an_error(log_file: str) -> None:
    """The sidecar's log has only an error's type, since its text may quote the case."""
    from inspect_ai.log import read_eval_log_sample_summaries

    if failed := next((each for each in read_eval_log_sample_summaries(log_file) if each.error), None):
        print(f"Sample {failed.id} failed: {failed.error[:200]} ... {failed.error[200:][-600:]}")


def _switch_off_plugin_hooks() -> None:
    """Installed packages use hooks to send each sample to a tracking service."""
    from inspect_ai._util.entrypoints import ensure_entry_points
    from inspect_ai.hooks._hooks import get_all_hooks

    ensure_entry_points()
    for hook in get_all_hooks():
        hook.enabled = lambda: False


def _load(name: str, arguments: dict[str, Any]) -> Any:
    from inspect_ai._eval.loader import load_tasks

    # A task that shuffles or draws its cases with no seed of its own must still be the same in every read.
    random.seed(0)
    importlib.import_module("numpy.random").seed(0)
    tasks = load_tasks([name], arguments)
    if len(tasks) > 1:
        sys.exit(f"it has the tasks {', '.join(task.name for task in tasks)}; name one, as in {name}@NAME")
    if not tasks:
        sys.exit("Inspect finds no task there; give a file with a @task function, or PACKAGE/NAME")
    return tasks[0]


def _choose_cases(task: Any, limit: int | None) -> list[dict[str, Any]]:
    """Leaves the task with `limit` of its samples, which are the same whatever their order."""
    for number, sample in enumerate(task.dataset, 1):
        sample.id = number if sample.id is None else sample.id
    ids = sorted(
        (str(sample.id) for sample in task.dataset), key=lambda id: hashlib.sha256(id.encode()).digest()
    )
    kept = set(ids[:limit])
    task.dataset = task.dataset.filter(lambda sample: str(sample.id) in kept)
    return [
        {"id": str(sample.id), "prompt": _prompt(sample), "answer": _answer(sample)}
        for sample in task.dataset
    ]


def _prompt(sample: Any) -> Any:
    if isinstance(sample.input, str):
        return sample.input
    return [{"role": message.role, "content": message.text} for message in sample.input]


def _answer(sample: Any) -> str:
    """A letter means nothing where the choices are shuffled anew for each read."""
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    choices = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", sample.choices or (), strict=False))
    return "\n".join(sorted(choices.get(target, target) for target in targets))


def _facts(sample: Any) -> str:
    """Metadata often has what a reply is checked against. Objects in it count by their type alone."""
    metadata = json.dumps(sample.metadata, skipkeys=True, default=lambda value: type(value).__name__)
    return json.dumps([sample.id, _prompt(sample), _answer(sample), sorted(sample.choices or ()), metadata])


def _sources(task: Any) -> list[str]:
    """Hashes of the task's file and of the modules that it imported from its own folder."""
    from inspect_ai._util.registry import registry_lookup

    in_package = getattr(task, "__task_file__", None) is None
    own = (
        sys.modules[registry_lookup("task", task.name).__module__].__file__
        if in_package
        else task.__task_file__
    )
    folder = f"{Path(str(own)).resolve().parent}/"
    imported = {getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())} - {
        __file__
    }
    beside = {
        file
        for file in map(str, imported)
        # A virtual environment often lies in the same folder as a task.
        if file.startswith(folder)
        and file.endswith(".py")
        and "lib/python3." not in file.removeprefix(folder)
    }
    return sorted({hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in [str(own), *beside]})


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
