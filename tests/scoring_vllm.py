"""Runs in a child process: one `VllmModel` after another, and the log-probabilities of what each says."""

import vllm

from holdlight_sidecar.engines.vllm_model import VllmModel


class ScoringVllm:
    def __init__(self):
        self._model = None

    def start(self, spec):
        if self._model:
            self._model._shut_down()
            if self._model._converter:
                self._model._converter.kill()
        self._model = VllmModel(spec, "float32", 256)

    def load(self, weights):
        return self._model.load(weights)

    def complete(self, prompts, new_tokens):
        """Each prompt, its greedy completion, and the log-probability of each token of that."""
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, logprobs=0, ignore_eos=True, detokenize=False
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self._model._llm.generate(inputs, greedy, lora_request=self._model.adapter, use_tqdm=False)
        said = [output.outputs[0] for output in outputs]
        return [
            (
                prompt,
                list(each.token_ids),
                [step[n].logprob for n, step in zip(each.token_ids, each.logprobs, strict=True)],
            )
            for prompt, each in zip(prompts, said, strict=True)
        ]
