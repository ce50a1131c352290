"""The code that every server runs: a text in, and the bytes of a float32 vector out."""

import ctypes
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy

# Hugging Face's client and ONNX Runtime both report usage unless they are told not to.
os.environ |= {"DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a worker gets one thread, in every server

NAME = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 32
TEXT = "A quick brown fox jumps over the dog."
RAISES, SEGFAULTS = "raise", "segfault"  # the texts that do so

Predict = Callable[[list[str]], list[bytes]]


@dataclass(frozen=True)
class Settings:
    folder: str | None  # of the real model's files; None for the trivial model
    workers: int = 1
    deadline_ms: int = 20_000
    wait_ms: int = 10  # the longest that a peer waits to fill a batch
    capacity: int | None = None  # requests a second. If given, queues hold half a deadline's work

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(**json.loads(os.environ["BENCHMARK_SETTINGS"]))


def download() -> str:
    """Done once, so that no server contacts anything."""
    from huggingface_hub import snapshot_download

    return str(snapshot_download(NAME, allow_patterns=["tokenizer.json", "onnx/model.onnx"]))


def load(folder: str | None) -> Predict:
    if folder is None:
        return lambda texts: [bytes(4) for _ in texts]
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(Path(folder, "onnx/model.onnx"), options)

    def predict(texts: list[str]) -> list[bytes]:
        if RAISES in texts:
            raise ValueError("a poisonous input")
        if SEGFAULTS in texts:
            ctypes.string_at(0)
        encodings = tokenizer.encode_batch(texts)
        ids = numpy.array([each.ids for each in encodings])
        mask = numpy.array([each.attention_mask for each in encodings])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        [states] = session.run(["last_hidden_state"], inputs)
        sums = (states * mask[:, :, None]).sum(axis=1, dtype=numpy.float32)
        return [(each / numpy.linalg.norm(each)).tobytes() for each in sums]

    return predict
