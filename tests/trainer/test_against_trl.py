"""One batch through our objective and through TRL's GRPOTrainer: same advantages, loss and gradients."""

import pytest
import torch

from holdlight_trainer.grpo import Grpo
from holdlight_trainer.objective import group_advantages
from holdlight_trainer.settings import Settings

pytestmark = pytest.mark.slow


def uneven(completion_ids, **_):
    return [None if row == 2 else float(sum(ids) % 5) for row, ids in enumerate(completion_ids)]


def nudge(models, seed):
    for model in models:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"kl": 0.1, "temperature": 0.8}, {"beta": 0.1, "temperature": 0.8}),
        ({"average": "completion", "kl": 0.1}, {"loss_type": "grpo", "beta": 0.1}),
        ({"mask_truncated": True}, {"mask_truncated_completions": True}),
    ],
)
def test_loss_and_gradients_match(task, tmp_path, ours, theirs):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    settings = Settings(
        **task | ours | {"reward": [f"{__file__}:uneven"], "max_new_tokens": 60, "micro_batch": 5}
    )
    grpo = Grpo(settings)
    config = trl.GRPOConfig(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=18,
        num_generations=6,
        max_completion_length=60,
        num_iterations=2,
        use_cpu=task["device"] == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **theirs,
    )
    peer = trl.GRPOTrainer(settings.model, uneven, config, Dataset.from_list(grpo.rows))
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    models = grpo.policy.model, peer.model

    nudge(models, seed=1)  # Away from the reference, so that the KL term has a gradient.
    grpo.progress.step = 1
    rollouts = grpo.roll_out()
    assert 0 < rollouts.truncated.sum() < 18
    assert rollouts.scores.total.isnan().any()
    peer._generate_single_turn = lambda *_, **__: ([list(ids) for ids in rollouts.tokens], None, None)
    peer_batch = peer._generate_and_score_completions([{"prompt": prompt} for prompt in rollouts.prompts])
    torch.testing.assert_close(group_advantages(rollouts.scores.total, 6), peer_batch["advantages"].cpu())

    batches = grpo.micro_batches(rollouts)
    for _update in ("on the policy that sampled", "on one that has moved"):
        loss = sum(grpo.backward(batch) for batch in batches)
        peer_loss = peer.compute_loss(peer.model, peer_batch)
        peer_loss.backward()
        assert loss == pytest.approx(peer_loss.item(), abs=1e-5)
        gradients = [{name: weight.grad for name, weight in model.named_parameters()} for model in models]
        torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)
        for model in models:
            model.zero_grad()
        nudge(models, seed=2)
    assert peer._metrics["train"]["clip_ratio/region_mean"][-1] > 0
