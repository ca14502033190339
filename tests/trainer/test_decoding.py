from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from holdlight_trainer.decoding import Decoder
from holdlight_trainer.stretch import can_stretch

pytestmark = pytest.mark.slow

STOP = 1
SHAPE = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.4}
HEADS = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "llama": HEADS,
    "qwen3": HEADS | {"head_dim": 8, "num_attention_heads": 6, "num_key_value_heads": 2},
    "mixtral": HEADS | {"num_local_experts": 3},
    "gpt2": {"n_head": 2},  # Learned positions.
    "bloom": {"n_head": 2},  # ALiBi, and no position_ids.
    "gemma2": HEADS | {"head_dim": 8, "sliding_window": 3},  # Sliding window and capped logits.
    "lfm2": HEADS | {"layer_types": ["conv", "full_attention"]},  # Hybrid.
    "mamba": {"state_size": 4},  # Recurrent.
}
PROMPTS = [(3, 4, 5, 6, 7)] * 3 + [(8, 9)] * 2 + [(5,)]


def build(family, device):
    torch.manual_seed(0)
    special = {"eos_token_id": STOP, "bos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | special)
    return AutoModelForCausalLM.from_config(config).eval().to(device)


@pytest.fixture(params=["by branch", "in stretches"])
def sampler(request, monkeypatch):
    """A CPU can decode in stretches too, though it gains nothing."""
    monkeypatch.setattr("holdlight_trainer.decoding.STRETCH_TOKENS", 3)

    def make(model, *arguments):
        decoder = Decoder(model, *arguments)
        able = can_stretch(model, DynamicCache(config=model.config))
        decoder.in_stretches = able and request.param == "in stretches"
        return decoder

    return make


def logits_alone(model, tokens):
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "completions", [[(2, 0, 4, 1), (2, 0, 4, 1), (1,), (9, 9, 9, 9, 9), (3, 1), (7, 7)], [(1,)] * 6]
)
def test_log_probs_and_gradients_equal_those_of_each_row_run_alone(family, completions, device):
    model = build(family, device)
    batched, mask = Decoder(model, {STOP}, temperature=0.7).log_probs(PROMPTS, completions)
    alone = []
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = logits_alone(model, prompt + completion)[len(prompt) - 1 : -1]
        alone.append((logits / 0.7).log_softmax(-1)[range(len(completion)), completion])
    torch.testing.assert_close(batched[mask.bool()], torch.cat(alone), atol=1e-4, rtol=1e-4)
    weights = list(model.parameters())
    ours, expected = (torch.autograd.grad(values.sum(), weights) for values in (batched, torch.cat(alone)))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_cold_sampling_is_each_rows_own_greedy_continuation(family, sampler, device):
    model = build(family, device)
    sampled = sampler(model, {STOP, 6}, 1e-5).sample(PROMPTS, max_new_tokens=7)
    for prompt, completion in zip(PROMPTS, sampled, strict=True):
        greedy = ()
        while len(greedy) < 7 and not {STOP, 6} & set(greedy):
            greedy += (logits_alone(model, prompt + greedy)[-1].argmax().item(),)
        assert completion == greedy


def test_rows_that_fork_and_finish_are_drawn_with_the_models_probabilities(sampler, device):
    decoder = sampler(build("llama", device), {STOP, 2, 3}, 0.8)
    prompts, draws = [(4, 5, 6), (8,)], 8000
    rows = [prompt for prompt in prompts for _ in range(draws)]
    common = Counter(zip(rows, decoder.sample(rows, max_new_tokens=3), strict=True)).most_common(30)
    pairs, counts = zip(*common, strict=True)
    expected = decoder.log_probs(*zip(*pairs, strict=True))[0].sum(dim=1).exp().cpu() * draws
    assert {len(completion) for _, completion in pairs} == {1, 2, 3}
    assert ((torch.tensor(counts) - expected).abs() < 4 * expected.sqrt()).all()


def test_only_models_with_one_shape_of_step_are_recorded():
    models = {family: build(family, "cpu") for family in FAMILIES}
    able = {
        family for family, model in models.items() if can_stretch(model, DynamicCache(config=model.config))
    }
    assert able == {"llama", "qwen3"}
