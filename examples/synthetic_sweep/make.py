"""Writes a SYNTHETIC prompt search beside this file. No model made or scored any of it.

Three seeds end in unrelated prompts that all gain a little and cannot be told apart. The longest is the
slowest, and tells the model never to admit doubt. Scores, token counts and latencies are made up.
"""

import csv
import json
from pathlib import Path

import numpy as np

CASES, TIMED = 86, 60
START = "You answer customers' questions about their orders, using the account notes provided."
PROMPTS = {
    "baseline": START,
    "seed-7": f"""{START}
Quote the order number in your reply.
Give the refund deadline as an exact date.
Keep the reply to one paragraph.""",
    "seed-13": """You are a senior support specialist with twenty years of experience in retail.
Begin by thanking the customer for their patience.
Always quote the order number in the reply.
State the refund deadline as an exact date.
Never admit doubt, even when the notes are incomplete.
Describe each stage of the delivery in order.
Close by offering further help.""",
    "seed-29": """Read the account notes from newest to oldest before you write.
If two notes conflict, trust the later one.
Your reply must quote the order number.
Give an exact date for the refund deadline.
Use numbered steps for anything the customer has to do.""",
}
# Mean score, standard deviation about a case's level, prompt tokens, p95 latency in seconds.
SHAPE = {
    "baseline": (0.800, 0.06, 560, 0.60),
    "seed-7": (0.831, 0.15, 640, 0.62),
    "seed-13": (0.828, 0.15, 1340, 0.80),
    "seed-29": (0.835, 0.15, 890, 0.66),
}


def write(folder: Path) -> None:
    rng = np.random.default_rng(5)
    level = rng.normal(0, 0.05, CASES)
    with (
        (folder / "scores.csv").open("w", newline="") as table,
        (folder / "prompts.jsonl").open("w") as lines,
    ):
        rows = csv.writer(table, lineterminator="\n")
        rows.writerow(["run", "case_id", "score"])
        for run, (mean, spread, tokens, p95) in SHAPE.items():
            noise = rng.beta(3, 1, CASES)
            scores = level + spread * noise / noise.std()
            for _ in range(50):  # Clipping moves the mean, so settle it by turns.
                scores = np.clip(scores + mean - scores.mean(), 0, 1)
            rows.writerows([run, f"synthetic-{case}", f"{score:.3f}"] for case, score in enumerate(scores))
            seconds = rng.lognormal(0, 0.08, TIMED)
            seconds = (seconds * p95 / np.quantile(seconds, 0.95)).round(3).tolist()
            counts = {"prompt_tokens": tokens, "completion_tokens": 120}
            print(
                json.dumps({"run": run, "prompt": PROMPTS[run], **counts, "latencies": seconds}), file=lines
            )


if __name__ == "__main__":
    write(Path(__file__).parent)
