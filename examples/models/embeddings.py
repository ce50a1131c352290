"""Sentence embeddings, on ONNX Runtime. Calls that wait together run as one batch."""

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Encoding, Tokenizer

import yatta

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

tokenizer: Tokenizer
session: onnxruntime.InferenceSession


def load() -> None:
    global tokenizer, session
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()  # a long text is refused, not cut short in silence
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # for more cores, add workers
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)


@yatta.batched(max_size=32, split_on_failure=True)
def embed(texts: list[str]) -> list[list[float] | ValueError]:
    """A unit vector for each text. An error in place of one fails that call alone."""
    encodings = [tokenizer.encode(text) for text in texts]
    fitting = [each for each in encodings if len(each) <= MAX_TOKENS]
    vectors = iter(_infer(fitting) if fitting else ())
    return [
        next(vectors)
        if len(each) <= MAX_TOKENS
        else ValueError(f"The text has {len(each)} tokens, and the limit is {MAX_TOKENS}.")
        for each in encodings
    ]


def _infer(encodings: list[Encoding]) -> list[list[float]]:
    longest = max(map(len, encodings))
    for each in encodings:
        each.pad(longest)
    ids = numpy.array([each.ids for each in encodings])
    mask = numpy.array([each.attention_mask for each in encodings])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
    [states] = session.run(["last_hidden_state"], inputs)
    sums = (states * mask[:, :, None]).sum(axis=1)
    return [(each / numpy.linalg.norm(each)).tolist() for each in sums]
