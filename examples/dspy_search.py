"""DSPy's GEPA on a small local model. The program is scored as DSPy runs it, so the sidecar needs no model.

holdlight sweep --seeds 7,13,29 -- python examples/dspy_search.py
"""

import os

# DSPy would otherwise download a table of prices.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"

import dspy
import torch
from dspy.adapters.base import Prompt, user_message
from dspy.lm15 import Message, Response, Usage
from dspy.teleprompt.gepa import InstructionProposer
from small_model import SEED_PROMPT, chat, frozen_sums, is_right, propose, training_sums

from holdlight.integrations.dspy import scores_of
from holdlight.integrations.gepa import HoldlightCallback

REFLECTION = (
    "The replies are too long. Write a new instruction of one sentence that asks for only the result."
)


class Plain(dspy.Adapter):
    """DSPy's own adapters ask for field markers or JSON, which a model this small cannot write."""

    def format(self, signature, demos, inputs):
        text = "\n\n".join(str(value) for value in inputs.values())
        return Prompt(system=signature.instructions, messages=[user_message(text)])

    def parse(self, signature, completion):
        return dict.fromkeys(signature.output_fields, completion)


class Local:
    def __init__(self, reply):
        self.reply = reply

    def complete(self, request):
        message = Message.assistant(self.reply(request.system, request.messages[-1].parts[0].text))
        return Response(id=None, model="local", message=message, finish_reason="stop", usage=Usage())


def metric(gold, prediction, trace=None, pred_name=None, pred_trace=None):
    return float(is_right(prediction.answer, gold.answer))


def examples(sums):
    return [dspy.Example(**each).with_inputs("prompt") for each in sums]


# With DSPy's cache on, one seed can be handed another's proposals.
solver = dspy.BaseLM("solver", engine=Local(lambda system, text: chat(system, [text])[0]), cache=False)
proposer = dspy.BaseLM("proposer", engine=Local(lambda task, text: propose(f"{text}\n\n{task}")), cache=False)
dspy.configure(lm=solver, adapter=Plain(), num_threads=1)
program = dspy.Predict(dspy.Signature("prompt -> answer", SEED_PROMPT))
sums, held_out = examples(training_sums()), examples(frozen_sums()[:32])

watch = HoldlightCallback(run="sums", evaluate=scores_of(program, held_out, metric))
torch.manual_seed(watch.seed)
optimizer = dspy.GEPA(
    metric,
    reflection_lm=proposer,
    instruction_proposer=InstructionProposer(base_instructions=REFLECTION, adapter=Plain()),
    max_metric_calls=36,
    seed=watch.seed,
    gepa_kwargs={"callbacks": [watch], "stop_callbacks": watch.should_stop},
)
print(optimizer.compile(program, trainset=sums[8:], valset=sums[:8]).signature.instructions)
