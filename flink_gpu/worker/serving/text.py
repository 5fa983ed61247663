"""Text encoders from the Hugging Face Hub or a folder."""

from __future__ import annotations

import os
import threading

import torch

from flink_gpu.errors import SetupError, StorageError
from flink_gpu.storage.paths import as_path
from flink_gpu.storage.replacing import on_this_machine
from flink_gpu.worker.serving import SHARED_PATH

# Texts are sorted by length and padded this many at a time.
_TEXTS_AT_ONCE = {"cpu": 32, "cuda": 256}


class TextEncoder:
    """Pools as the model's sentence-transformers files say, or else takes the mean of the tokens."""

    def __init__(
        self, path: str, version: str, inputs: object, outputs: object, device: torch.device
    ) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ModuleNotFoundError as missing:
            raise SetupError(
                f"Text encoders need {missing.name}. Install flink-gpu[huggingface] on every TaskManager."
            ) from None
        source = as_path(path)
        try:
            with on_this_machine(source) as folder:
                self._model = SentenceTransformer(os.path.expanduser(folder), device=str(device))
        except (OSError, ValueError) as failure:
            reason = " ".join(str(failure).split())[:300]
            raise StorageError(
                f"{source} cannot be loaded as a text encoder ({reason}). Give its name on the Hugging Face "
                f"Hub, or its folder. {SHARED_PATH}"
            ) from None
        self._at_once = _TEXTS_AT_ONCE[device.type]
        # A fast tokenizer cannot be used by two threads at once.
        self._turn = threading.Lock()

    def __call__(self, texts: list[str]) -> torch.Tensor:
        with self._turn:
            return self._model.encode(
                texts, batch_size=self._at_once, convert_to_tensor=True, show_progress_bar=False
            )
