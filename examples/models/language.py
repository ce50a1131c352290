"""Text from a small language model, on PyTorch, one token at a time."""

from collections.abc import Iterator

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, TokenizersBackend

MODEL = "distilbert/distilgpt2"
TOP_K = 40

tokenizer: TokenizersBackend
model: PreTrainedModel


def load() -> None:
    global tokenizer, model
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)


def generate(prompt: str, max_tokens: int, seed: int) -> Iterator[str]:
    random = torch.Generator().manual_seed(seed)
    decoder = DecodeStream()  # holds back a token that ends in the middle of a character
    unread, cache = tokenizer.encode(prompt), None
    for _ in range(max_tokens):
        output = model(torch.tensor([unread]), past_key_values=cache, logits_to_keep=1)
        scores, candidates = output.logits[0, -1].topk(TOP_K)
        token = int(candidates[scores.softmax(0).multinomial(1, generator=random)])
        if token == tokenizer.eos_token_id:
            return
        if piece := decoder.step(tokenizer.backend_tokenizer, token):
            yield piece
        unread, cache = [token], output.past_key_values
