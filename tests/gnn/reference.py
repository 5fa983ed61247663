"""The layers as their papers write them, on dense float64 matrices, and small graphs to learn."""

import numpy as np
import pyarrow as pa


def adjacency(pairs, nodes):
    matrix = np.zeros((nodes, nodes))
    for head, tail in pairs:
        matrix[head, tail] = matrix[tail, head] = head != tail
    return matrix


def encode(kind, weights, matrix, rows):
    """`weights` is an encoder's state as NumPy arrays."""
    layers = sum(name.endswith(".bias") for name in weights)
    for index in range(layers):
        own = {
            name.split(".")[1]: value for name, value in weights.items() if name.startswith(f"layer{index}.")
        }
        outputs = _LAYERS[kind](own, matrix, rows @ own["weight"]) + own["bias"]
        rows = outputs + rows @ own["own_weight"] if "own_weight" in own else outputs
        if index < layers - 1:
            rows = np.where(rows > 0, rows, np.expm1(rows) if kind == "gat" else 0)
    return rows


def _graphsage(weights, matrix, mapped):
    return matrix @ mapped / np.maximum(matrix.sum(1, keepdims=True), 1)


def _gcn(weights, matrix, mapped):
    looped = matrix + np.eye(len(matrix))
    scale = np.diag(looped.sum(1) ** -0.5)
    return scale @ looped @ scale @ mapped


def _gat(weights, matrix, mapped):
    outputs = []
    attention = zip(weights["source_attention"], weights["target_attention"], strict=True)
    for part, (source, target) in zip(
        np.hsplit(mapped, len(weights["source_attention"])), attention, strict=True
    ):
        logits = (part @ target)[:, None] + (part @ source)[None, :]
        shares = np.exp(np.where(logits > 0, logits, 0.2 * logits)) * (matrix + np.eye(len(matrix)))
        outputs.append(shares / shares.sum(1, keepdims=True) @ part)
    return np.hstack(outputs)


_LAYERS = {"graphsage": _graphsage, "gcn": _gcn, "gat": _gat}


def communities(nodes=120, seed=0):
    """Edges, features and labels of three communities. A node's own features are a weak hint."""
    random = np.random.default_rng(seed)
    heads = np.repeat(np.arange(nodes), 4)
    tails = (heads + 3 * random.integers(1, nodes // 3, len(heads))) % nodes
    names = np.array([f"n{node}" for node in range(nodes)])
    vectors = random.normal(size=(nodes, 6)) + 1.2 * np.eye(3, 6)[np.arange(nodes) % 3]
    return (
        pa.table({"head": names[heads], "tail": names[tails]}),
        pa.table({"id": names, "vector": pa.array(vectors.tolist(), pa.list_(pa.float32()))}),
        pa.table({"id": names, "label": np.array(["red", "green", "blue"])[np.arange(nodes) % 3]}),
    )
