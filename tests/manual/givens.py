"""Made-up files under the names that the manual's code blocks read."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

ROWS = 2000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def write_edges(path, names=(), relations=("treats", "causes")):
    random = np.random.default_rng(len(str(path)))
    nodes = [*names, *(f"n{number}" for number in range(60))]
    rows = zip(
        random.choice(nodes, ROWS), random.choice(relations, ROWS), random.choice(nodes, ROWS), strict=True
    )
    with pa.output_stream(path) as file:
        file.write("".join("\t".join(row) + "\n" for row in rows).encode())
    return path


def download(name):
    """Stands in for `gpu.datasets.download`, whose own tests use a local server."""
    relation = "/location/country/form_of_government"
    return [
        write_edges(Path(f"{split}.tsv"), ["/m/027rn"], [relation]) for split in ("train", "valid", "test")
    ]


def write_all():
    random = np.random.default_rng(0)
    write_edges("train.tsv.gz")
    write_edges("links.tsv", ["home"])
    write_edges("edges.tsv", ["aspirin"])
    Path("queries.csv").write_text("head,relation\naspirin,treats\n")
    ratings = pa.table(
        {
            "userId": random.integers(50, size=ROWS),
            "movieId": random.integers(40, size=ROWS),
            "rating": random.integers(1, 6, ROWS),
        }
    )
    Path("ratings").mkdir()
    for path in ("ratings.csv", "ratings/part-1.csv"):
        pyarrow.csv.write_csv(ratings, path)
    movies = pa.table({"movieId": range(40), "title": [f"Film {number}" for number in range(40)]})
    pyarrow.csv.write_csv(movies, "movies.csv")
    vectors = random.random((20, 4), np.float32)
    Path("base-1.fvecs").write_bytes(b"".join(np.int32(4).tobytes() + row.tobytes() for row in vectors))
    np.save("weights.npy", vectors[:4])
    Path("karate.mtx").write_text("%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n")
    Path("reviews.jsonl").write_text('{"stars": 4, "text": "Good"}\n')
    Path("photos").mkdir()
    Path("photos/cat.jpg").write_bytes(random.bytes(100))
    Path("events").mkdir()
    pq.write_table(pa.table({"user": range(20), "vector": list(vectors)}), "events/part-1.parquet")
    write_clicks(random)
    write_citations(random)


def write_clicks(random):
    item, lengths = random.integers(30, size=ROWS), random.integers(4, size=ROWS)
    clicks = {
        "age": random.uniform(18, 80, ROWS),
        "price": random.lognormal(size=ROWS),
        "user": [f"u{number}" for number in random.integers(50, size=ROWS)],
        "item": item,
        "tags": [list(random.choice(list("abcde"), length)) for length in lengths],
        "shares": [list(random.random(length)) for length in lengths],
        "clicked": random.random(ROWS) < item / 30,
        "seconds": item + random.exponential(size=ROWS),
    }
    pq.write_table(pa.table(clicks), "clicks.parquet")


def write_citations(random):
    papers = [f"paper{number}" for number in range(90)]
    Path("citations.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in random.choice(papers, (400, 2))))
    vectors = np.eye(3)[np.arange(90) % 3] + random.random((90, 3))
    lines = (
        ",".join([paper, *map(str, vector)]) + "\n" for paper, vector in zip(papers, vectors, strict=True)
    )
    Path("papers.csv").write_text("".join(lines))
    for start, split in ((0, "train"), (30, "valid"), (60, "test")):
        topics = pa.table({"id": papers[start : start + 30], "label": ["a", "b", "c"] * 10})
        pyarrow.csv.write_csv(topics, f"topics-{split}.csv")


def downloaded_encoder():
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(ENCODER, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    except Exception as failure:
        pytest.skip(f"{ENCODER} cannot be downloaded: {failure}")
