"""A plain REINFORCE loop on several ranks, which are one run and stop together on a hold.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_loop.py

It needs a sidecar on the same model. The reward pays for brevity alone, so the answers soon get worse.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import holdlight

SAMPLES, MAX_NEW_TOKENS = 8, 14

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--address", help="the sidecar (default: HOLDLIGHT_ADDRESS, then 127.0.0.1:7411)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--learning-rate", type=float, default=2e-5)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)


def train_one_step() -> tuple[list[str], list[str], torch.Tensor]:
    """Samples answers to a question of this rank's own. The backward pass waits for every rank."""
    question = "What is {} + {}?".format(*torch.randint(40, 99, (2,)).tolist())
    chats = [[{"role": "user", "content": question}]] * SAMPLES
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**asked, do_sample=True, max_new_tokens=MAX_NEW_TOKENS)
    answers = tokens[:, asked["input_ids"].shape[1] :]
    ends = answers == tokenizer.eos_token_id
    said = ends.cumsum(dim=1) - ends.long() == 0
    rewards = 1 - said.sum(dim=1) / MAX_NEW_TOKENS
    logits = policy(tokens[:, :-1]).logits[:, -answers.shape[1] :]
    log_probability = (logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0] * said).sum(dim=1)
    (log_probability * (rewards.mean() - rewards)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return [question] * SAMPLES, tokenizer.batch_decode(answers, skip_special_tokens=True), rewards


run = holdlight.connect(args.address, run="torchrun-loop", model=args.model)
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
policy = torch.nn.parallel.DistributedDataParallel(model)
for step in range(1, args.steps + 1):
    prompts, texts, rewards = train_one_step()
    run.rollouts(step, prompts=prompts, completions=texts, rewards=rewards)
    if step % 4 == 0:
        run.checkpoint(step, policy)
    if run.should_stop():
        break
run.close()

sys.stdout.write(f"Rank {dist.get_rank()} of run {run.id} ended at step {step}. {run.verdict}\n")
dist.destroy_process_group()
