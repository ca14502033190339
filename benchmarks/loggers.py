"""One logger in a process of its own, for logging_cost.py. The peers' Python has no Holdlight.

python loggers.py LOGGER STEPS.pickle FOLDER PAUSE [ADDRESS [SWEEP]]
"""

import json
import os
import pickle
import sys
import time
from contextlib import contextmanager
from pathlib import Path

COLUMNS = ["prompts", "completions", "rewards"]


def rows(columns):
    return zip(*(columns[name] for name in COLUMNS), strict=True)


@contextmanager
def holdlight(folder, address, sweep=None):
    from holdlight import connect

    with connect(address, run="logging", seed=0, sweep=sweep) as run:
        run.rollouts(0, prompts=["warm"], completions=["up"])
        run.flush()
        yield (
            (lambda step, columns: run.rollouts(step, **columns)),
            lambda: run.flush(600) or sys.exit("lost"),
        )


@contextmanager
def jsonl(folder):
    """With no fsync."""
    with (folder / "rollouts.jsonl").open("w") as file:

        def log(step, columns):
            for prompt, completion, reward in rows(columns):
                row = {"step": step, "prompt": prompt, "completion": completion, "reward": reward}
                file.write(json.dumps(row) + "\n")
            file.flush()

        yield log, None


@contextmanager
def trackio(folder):
    os.environ["TRACKIO_DIR"] = str(folder)
    import trackio

    def log(step, columns):
        trackio.log({"rollouts": trackio.Table(columns=COLUMNS, data=list(map(list, rows(columns))))}, step)

    trackio.init("logging", embed=False, auto_log_gpu=False, auto_log_cpu=False)
    yield log, None
    trackio.finish()


@contextmanager
def mlflow(folder):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder.parent}/mlflow.db")
    experiment = mlflow.create_experiment(folder.name, artifact_location=str(folder))
    with mlflow.start_run(experiment_id=experiment):
        yield (lambda step, columns: mlflow.log_table(columns, f"rollouts-{step}.json")), None


@contextmanager
def wandb(folder):
    for kind in ("", "_DATA", "_CACHE", "_CONFIG"):
        os.environ[f"WANDB{kind}_DIR"] = str(folder)
    import wandb

    def log(step, columns):
        run.log({"rollouts": wandb.Table(columns=COLUMNS, data=list(map(list, rows(columns))))}, step)

    with wandb.init(mode="offline") as run:
        yield log, None


def main(name, steps_file, folder, pause, *more):
    """With a pause, each step is acknowledged before it. Without, steps go flat out."""
    steps, pause = pickle.loads(Path(steps_file).read_bytes()), float(pause)
    calls, acknowledgements = [], []
    with globals()[name](Path(folder), *more) as (log, flush):
        began, cpu_began = time.perf_counter(), time.process_time()
        for step, columns in enumerate(steps):
            called = time.perf_counter()
            log(step, columns)
            calls.append(time.perf_counter() - called)
            if pause and flush:
                flush()
                acknowledgements.append(time.perf_counter() - called)
            time.sleep(pause)
        if flush:
            flush()
    measured = {"seconds": time.perf_counter() - began, "cpu": (time.process_time() - cpu_began) / len(steps)}
    print(json.dumps(measured | {"calls": calls, "acknowledgements": acknowledgements}))


if __name__ == "__main__":
    main(*sys.argv[1:])
