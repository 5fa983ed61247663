"""Embed a table of sentences with a Hugging Face encoder, in batches, on the GPU if there is one.

    pip install transformers
    python examples/sentence_embeddings.py "How do I make bread?" --sentences lines.txt

The model is downloaded on first use. Prints the sentences that are closest to the query.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import torch

import flink_gpu as gpu

SENTENCES = [
    "Knead the dough and let it rise overnight.",
    "The night train to Vienna leaves from platform nine.",
    "A watermark tells an operator that earlier events have arrived.",
    "Bake the loaf until its crust sounds hollow.",
    "Interest rates stayed level for a third month.",
    "The goalkeeper saved two penalties.",
]


class Encoder(torch.nn.Module):
    """Maps sentences to unit vectors. map_batches moves a module to the device once for each worker."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel, AutoTokenizer

        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)

    def forward(self, sentences: list[str]) -> torch.Tensor:
        # Flink's batches are sized by the text's bytes, which says little about the encoder's memory.
        # Groups of similar length also waste the least work on padding.
        order = torch.tensor([len(sentence) for sentence in sentences]).argsort()
        groups = [self.encode([sentences[index] for index in group.tolist()]) for group in order.split(64)]
        return torch.cat(groups)[order.argsort()]

    def encode(self, sentences: list[str]) -> torch.Tensor:
        tokens = self.tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        tokens = tokens.to(self.model.device)
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query", nargs="?", default="How do I make bread?")
    parser.add_argument("--sentences", type=Path, help="a text file with one sentence a line")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    arguments = parser.parse_args()

    sentences = arguments.sentences.read_text().splitlines() if arguments.sentences else SENTENCES
    encoder = Encoder(arguments.model).eval()
    with torch.no_grad():
        query = encoder([arguments.query])[0].numpy()

    t_env = gpu.environment(parallelism=2)
    table = gpu.from_arrow(t_env, pa.table({"sentence": sentences}))
    table = gpu.map_batches(table, encoder, inputs=["sentence"], outputs={"vector": "ARRAY<FLOAT>"})
    table = gpu.map_batches(
        table,
        lambda vectors, query: vectors @ query,
        inputs=["vector"],
        constants={"query": query},
        outputs={"score": "FLOAT"},
    )
    closest = table.select(table.sentence, table.score).order_by(table.score.desc).fetch(3)
    for row in gpu.to_arrow(closest).sort_by([("score", "descending")]).to_pylist():
        print(f"{row['score']:.3f}  {row['sentence']}")


if __name__ == "__main__":
    main()
