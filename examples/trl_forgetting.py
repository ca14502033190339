"""TRL's GRPOTrainer learns sums from an honest reward, forgets another skill, and Holdlight names it.

    python examples/trl_forgetting.py

It starts a sidecar with three frozen sets, whose files and log stay in OUT.
"""

import json
import re
import sys
from pathlib import Path

from holdlight_trainer import sums

SETS = """
[sets.sums]  # the target
frozen = {sums}

[sets.products]
frozen = {products}

[sets.counting]
frozen = {counting}
grader = {grader}
"""


def mentions(completion: str, answer: str) -> bool:
    """Both "20 comes after 19" and "after 19 comes 20" are right."""
    return answer in re.findall(r"\d+", completion)


def write_set(file: Path, answers: dict[str, int]) -> Path:
    system = {"role": "system", "content": "Be brief."}
    cases = (
        {"prompt": [system, {"role": "user", "content": question}], "answer": str(answer)}
        for question, answer in answers.items()
    )
    file.write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    return file


def write_data(folder: Path) -> tuple[Path, Path]:
    """Returns the training questions and the sidecar's settings."""
    questions, frozen = sums.write_data(folder)
    products = {f"What is {a} x {b}?": a * b for a in range(2, 12) for b in range(2, 12)}
    counting = {f"What number comes after {n}?": n + 1 for n in range(1, 101)}
    values = {
        "sums": frozen,
        "products": write_set(folder / "products.jsonl", products),
        "counting": write_set(folder / "counting.jsonl", counting),
        "grader": f"{Path(__file__).resolve()}:mentions",
    }
    settings = folder / "holdlight.toml"
    settings.write_text(SETS.format(**{name: json.dumps(str(value)) for name, value in values.items()}))
    return questions, settings


def main() -> None:
    # Imported here, since the sidecar's graders load this file too.
    from trl_grpo import make_trainer, own_sidecar, parse_arguments

    from holdlight.integrations.transformers import HoldlightCallback

    args = parse_arguments(__doc__)
    if args.address:
        sys.exit("This example starts its own sidecar: leave out --address and HOLDLIGHT_ADDRESS.")
    questions, settings = write_data(args.out.resolve())
    trainer = make_trainer(args, questions, {sums.correct: 1})
    with own_sidecar(args, f"--config={settings}") as address:
        callback = HoldlightCallback(trainer, address, run="trl-forgetting", stop_on_hold=True, wait=600)
        trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=args.resume)
    verdict = callback.run.verdict
    for name, each in verdict.sets.items():
        if each.versus_baseline:
            change = each.versus_baseline.delta
            print(f"{name:9} {each.score:.2f} ({change:+.2f}), {each.state}, gain {each.gain}")
    print(f"Ended at step {trainer.state.global_step}. The last verdict is {verdict}")


if __name__ == "__main__":
    main()
