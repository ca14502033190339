"""Runs in a child process, and compares what each engine's model computes with the model that was saved."""

from dataclasses import dataclass

import pytest
import transformers

import families
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.weights import checkpoint_weights, starting_weights
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.engines.transformers_model import TransformersModel
from models import SMALL_CACHE

# Longer than the models' sliding windows.
PROMPTS = [list(range(6 + n, 26 + 3 * n)) for n in range(3)]
NEW_TOKENS = 6


@dataclass
class Outcome:
    kind: str
    gap: float
    """The most by which a log-probability differs from the saved model's."""
    gap_to_last: float
    """The same for the model that the engine held before, which shows that a stale one would be seen."""
    notes: str


class FamilyChecker:
    def __init__(self, placement):
        self._placement, self._vllm = placement, None
        transformers.logging.disable_progress_bar()
        families.inspect_in_this_process(pytest.MonkeyPatch())

    def check(self, engine, family, kinds, folder):
        """Loads a checkpoint of each kind in turn, and then the starting model again."""
        start = StartingModel(str(families.save_start(family, folder / "start")))
        settings = EngineSettings(vllm_option=SMALL_CACHE, **self._placement)
        spec = EngineSpec(engine, start.folder, starting_weights(start), settings)
        model = self._start_vllm(spec) if engine == "vllm" else TransformersModel(spec, "float32")
        outcomes, last = [], families.load(start.folder)
        for seed, kind in enumerate([*kinds, "start"], 1):
            if kind == "start":
                saved, weights = families.load(start.folder), spec.start
            else:
                saved = families.save_checkpoint(start.folder, kind, folder / str(seed), seed)
                weights = checkpoint_weights(start, folder / str(seed))
            notes = model.load(weights) or []
            said = list(_from_vllm(model) if engine == "vllm" else _from_transformers(model))
            outcomes.append(Outcome(kind, _gap(said, saved), _gap(said, last), " ".join(notes)))
            last = saved
        return outcomes

    def _start_vllm(self, spec):
        from holdlight_sidecar.engines.vllm_model import VllmModel

        if self._vllm:
            self._vllm._shut_down()
        self._vllm = VllmModel(spec, "float32", 256)
        return self._vllm


def _from_vllm(model):
    """Each prompt, its greedy completion, and the log-probability of each token of that."""
    import vllm

    greedy = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    outputs = model._llm.generate(prompts, greedy, lora_request=model.adapter, use_tqdm=False)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        [said] = output.outputs
        steps = zip(said.token_ids, said.logprobs, strict=True)
        yield prompt, list(said.token_ids), [step[token].logprob for token, step in steps]


def _from_transformers(model):
    for prompt in PROMPTS:
        prompt, tokens = prompt[:-NEW_TOKENS], prompt[-NEW_TOKENS:]
        yield prompt, tokens, _along(model.module.cpu(), prompt, tokens)


def _along(model, prompt, tokens):
    # A token that a resized model has chosen may be beyond the other's vocabulary.
    tokens = [token % len(model.get_input_embeddings().weight) for token in tokens]
    rows = families.log_probabilities(model, prompt + tokens)[len(prompt) - 1 :]
    return [row[token].item() for row, token in zip(rows, tokens, strict=False)]


def _gap(said, model):
    return max(
        abs(ours - theirs)
        for prompt, tokens, values in said
        for ours, theirs in zip(values, _along(model, prompt, tokens), strict=True)
    )
