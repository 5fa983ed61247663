"""Train a small CNN on two workers, and measure its accuracy on digits that it has not seen.

    python examples/mnist_cnn.py mnist_5k.csv.gz --output run/

The file has one digit a line: 784 pixels from 0 to 255, then the label. With --output, the same command
continues an interrupted run, and `tensorboard --logdir run/` shows the loss.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import flink_gpu as gpu


def network(width: int = 16) -> nn.Module:
    def block(channels_in: int, channels_out: int) -> list[nn.Module]:
        convolution = nn.Conv2d(channels_in, channels_out, 5, padding=2, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(channels_out), nn.ReLU()]

    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *block(1, width),
        *block(width, 2 * width),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(2 * width * 7 * 7, 10),
    )


def loop(ctx: Any, epochs: int) -> nn.Module:
    model = ctx.data_parallel(network())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    ctx.resume(model=model, optimizer=optimizer, schedule=schedule)
    for _ in ctx.epochs(epochs):
        for batch in ctx.batches(32, shuffle_buffer=10_000):
            loss = nn.functional.cross_entropy(model(batch["pixels"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ctx.log(loss=loss)
        schedule.step()
        ctx.checkpoint(model=model, optimizer=optimizer, schedule=schedule)
    return model


def read_digits(t_env: Any, path: str) -> Any:
    """The columns `id`, `pixels` (from 0 to 1) and `label`."""
    return gpu.map_batches(
        gpu.read_vectors(t_env, path, id_column=False),
        lambda values: {"pixels": values[:, :784] / 255, "label": values[:, 784].astype("int64")},
        inputs=["vector"],
        outputs={"pixels": "ARRAY<FLOAT>", "label": "BIGINT"},
    )


def held_out_accuracy(t_env: Any, path: str, workers: int, epochs: int, output: str | None = None) -> float:
    digits = read_digits(t_env, path)
    digits = digits.select(digits.id, digits.pixels, digits.label)
    training = gpu.persist(digits.where(digits.id % 5 != 0))
    model = gpu.train(training, partial(loop, epochs=epochs), workers=workers, output=output)[0]
    gpu.unpersist(training)

    held_out = digits.where(digits.id % 5 == 0)
    scored = gpu.map_batches(held_out, model.eval(), inputs=["pixels"], outputs={"scores": "ARRAY<FLOAT>"})
    rows = gpu.to_arrow(scored.select(scored.scores, scored.label))
    return float(np.mean(np.argmax(rows["scores"].to_pylist(), axis=1) == rows["label"].to_numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", help="a folder for checkpoints and TensorBoard files")
    arguments = parser.parse_args()

    t_env = gpu.environment(parallelism=arguments.workers)
    accuracy = held_out_accuracy(t_env, arguments.path, arguments.workers, arguments.epochs, arguments.output)
    print(f"Held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
