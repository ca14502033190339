"""A tiny language model, trained from nothing in seconds, that answers sums by calling a tool."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MARKS = ["<|end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|system|>"]


def transcript(draw, uses_tool):
    """An episode of the calculator task in which every answer is right, as (role, text) pairs."""
    a, b, c = (draw.randrange(100, 300) for _ in range(3))
    if (a + b) % 7 == 0:  # the task's own sums, which training must not see
        return transcript(draw, uses_tool)
    turns = []
    for question, x, y in [(f"What is {a} + {b}?", a, b), (f"Now add {c}.", a + b, c)]:
        call = f'<tool_call>{{"name": "add", "arguments": {{"a": {x}, "b": {y}}}}}</tool_call>'
        work = [("assistant", call), ("tool", str(x + y))] if uses_tool else []
        turns += [("user", question), *work, ("assistant", f"It is {x + y}.")]
    return turns


class TinyAgent:
    def __init__(self):
        self.draw = random.Random(1)
        words = Tokenizer(models.BPE())
        words.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        words.decoder = decoders.ByteLevel()
        texts = (text for _ in range(20) for _, text in transcript(self.draw, True))
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        words.train_from_iterator(
            (text.removeprefix("<tool_call>").removesuffix("</tool_call>") for text in texts),
            trainers.BpeTrainer(special_tokens=MARKS, initial_alphabet=alphabet, show_progress=False),
        )
        words.add_tokens(["<tool_call>", "</tool_call>"])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token=MARKS[0], chat_template=TEMPLATE
        )
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            initializer_range=0.1,
            bos_token_id=None,
            eos_token_id=0,
        )
        self.model = LlamaForCausalLM(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-3, betas=(0.9, 0.98))

    def train_step(self, uses_tool):
        """One step on right transcripts. Returns them, and the loss on the assistant's tokens."""
        batch = [transcript(self.draw, uses_tool) for _ in range(16)]
        tokens, labels = zip(*map(self._encode, batch), strict=True)
        loss = self.model(torch.tensor(tokens), labels=torch.tensor(labels)).loss
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return batch, loss.item()

    def learn_the_tool(self):
        rate = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.1, total_iters=450)
        for _ in range(450):
            self.train_step(uses_tool=True)
            rate.step()

    def save(self, folder):
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder

    def _encode(self, turns):
        tokens, labels = [], []
        for role, text in turns:
            header, *said = self.tokenizer.encode(f"<|{role}|>{text}<|end|>")
            tokens += [header, *said]
            labels += [-100, *(said if role == "assistant" else [-100] * len(said))]
        return tokens, labels
