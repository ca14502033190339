"""GEPA searches for a system prompt under which a small local model gets sums right in 14 tokens.

    holdlight sweep --seeds 7,13,29 --model HuggingFaceTB/SmolLM2-135M-Instruct \
        --frozen examples/sums.csv --max-tokens 14 -- python examples/gepa_search.py
"""

import gepa
import torch
from small_model import SEED_PROMPT, chat, is_right, propose, training_sums

from holdlight.integrations.gepa import HoldlightCallback

REFLECTION = """An assistant was told: <curr_param>

<side_info>
Its replies are too long. Write a new instruction of one sentence that makes it give only the result."""


class Sums:
    """GEPA's adapter. Its default one would do, but asks one question at a time."""

    propose_new_texts = None

    def evaluate(self, batch, candidate, capture_traces=False):
        replies = chat(candidate["system"], [case["prompt"] for case in batch])
        pairs = list(zip(batch, replies, strict=True))
        scores = [float(is_right(reply, case["answer"])) for case, reply in pairs]
        return gepa.EvaluationBatch(replies, scores, pairs if capture_traces else None)

    def make_reflective_dataset(self, candidate, evaluated, components):
        case, reply = evaluated.trajectories[evaluated.scores.index(min(evaluated.scores))]
        return {"system": [{"Question": case["prompt"], "Reply": reply, "Result": case["answer"]}]}


sums = training_sums()
watch = HoldlightCallback(run="sums")
torch.manual_seed(watch.seed)
result = gepa.optimize(
    seed_candidate={"system": SEED_PROMPT},
    trainset=sums[16:],
    valset=sums[:16],
    adapter=Sums(),
    reflection_lm=propose,
    reflection_prompt_template=REFLECTION,
    reflection_minibatch_size=4,
    max_metric_calls=96,
    seed=watch.seed,
    callbacks=[watch],
    stop_callbacks=watch.should_stop,
)
print(result.best_candidate["system"])
