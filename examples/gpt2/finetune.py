"""Fine-tunes a causal language model from Hugging Face on text files, each one long sequence of tokens."""

from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain import Task

IGNORED = -100


class FineTune(Task):
    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.options["model"])

    def build_model(self):
        return AutoModelForCausalLM.from_pretrained(self.options["model"], dtype=torch.float32)

    def prepare(self, record):
        """Once for each file, and cached. It may be longer than the model's context, since it is cut afterwards."""
        tokens = self.tokenizer(record["text"], verbose=False)["input_ids"]
        return {"tokens": np.array([*tokens, self.tokenizer.eos_token_id])}

    def step(self, model, batch):
        tokens, lengths = batch["tokens"], batch["tokens_lengths"]
        # Padding follows the text, so no real token attends to it; it only has to be kept out of the loss.
        real = torch.arange(1, tokens.shape[1], device=tokens.device) < lengths[:, None]
        targets = tokens[:, 1:].masked_fill(~real, IGNORED).flatten()
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
        count = real.sum()
        loss = nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED)
        # With the count as the weight, each token counts the same, on whichever worker and in whichever micro-batch.
        return loss, {"acc": (logits.argmax(1) == targets).sum() / count}, count
