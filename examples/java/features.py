"""The Python function that SimilarItems.java applies. `python.files` ships it to the workers."""

from typing import Any


def standardize(vectors: Any, *, center: float) -> Any:
    """Shift a batch of vectors and scale each to length 1. NumPy and CuPy arrays both work."""
    shifted = vectors - center
    return shifted / ((shifted * shifted).sum(axis=1, keepdims=True) ** 0.5)
