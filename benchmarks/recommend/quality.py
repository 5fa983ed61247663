"""Test figures on Adult and MovieLens, with default settings."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import KBinsDiscretizer, MultiLabelBinarizer, OneHotEncoder, StandardScaler

import flink_gpu as gpu
from benchmarks.figures import Report, data_folder

ADULT = {
    "dense": ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"],
    "categorical": [
        *("workclass", "education", "marital-status", "occupation"),
        *("relationship", "race", "sex", "native-country"),
    ],
}


def run(report: Report, device: str, quick: bool) -> None:
    t_env = gpu.environment(2)
    options = {"device": device, "progress": False, "epochs": 1 if quick else None}
    folder = data_folder("adult")
    people = gpu.read_csv(t_env, folder / "adult.data")
    model = gpu.recommend.train(people, "income", positive=">50K", **ADULT, **options)
    found = model.evaluate(gpu.read_csv(t_env, folder / "adult.test"), positive=">50K.", device=device)
    report.add("Adult, test AUC", f"{found.auc:.4f}", target="0.91", met=found.auc >= 0.91)
    report.add("Adult, test accuracy", f"{found.accuracy:.2%}", target="85%", met=found.accuracy >= 0.85)

    parts = _movie_ratings(10_000 if quick else None)
    training, validation, test = (gpu.from_arrow(t_env, pa.Table.from_pandas(part)) for part in parts)
    features = {"dense": ["year"], "categorical": ["userId", "movieId", "genres"]}
    model = gpu.recommend.train(training, "liked", **features, validation=validation, **options)
    ours, theirs = model.evaluate(test, device=device).auc, _logistic_regression(*parts)
    report.add(
        "ml-latest-small, test AUC of rating >= 4",
        f"{ours:.4f}",
        f"{theirs:.4f}, scikit-learn's logistic regression",
        target="above it",
        met=ours > theirs,
    )


def _movie_ratings(most: int | None) -> list[pd.DataFrame]:
    """A random 80%, 10% and 10% of the ratings."""
    folder = data_folder("ml-latest-small")
    movies = pd.read_csv(folder / "movies.csv")
    movies["year"] = movies["title"].str.extract(r"\((\d{4})\)\s*$")[0].astype(float)
    movies["genres"] = movies["genres"].str.split("|")
    ratings = pd.read_csv(folder / "ratings.csv", nrows=most).merge(movies, how="left", on="movieId")
    ratings = ratings.assign(liked=ratings["rating"] >= 4)[["userId", "movieId", "genres", "year", "liked"]]
    lots = np.random.default_rng(0).integers(10, size=len(ratings))
    return [ratings[chosen].reset_index(drop=True) for chosen in (lots < 8, lots == 8, lots == 9)]


def _logistic_regression(training: pd.DataFrame, validation: pd.DataFrame, test: pd.DataFrame) -> float:
    """The test AUC on the same features, with the penalty that is best on the validation rows."""

    def years(part: pd.DataFrame) -> pd.DataFrame:
        return part[["year"]].fillna(training["year"].mean())

    ids = OneHotEncoder(handle_unknown="ignore").fit(training[["userId", "movieId"]])
    genres = MultiLabelBinarizer(sparse_output=True).fit(pd.concat([training, validation, test])["genres"])
    numeric = [KBinsDiscretizer(16).fit(years(training)), StandardScaler().fit(years(training))]

    def matrix(part: pd.DataFrame) -> scipy.sparse.csr_matrix:
        blocks = [ids.transform(part[["userId", "movieId"]]), genres.transform(part["genres"])]
        return scipy.sparse.hstack([*blocks, *(each.transform(years(part)) for each in numeric)]).tocsr()

    def auc(model: LogisticRegression, part: pd.DataFrame) -> float:
        return roc_auc_score(part["liked"], model.decision_function(matrix(part)))

    inputs = matrix(training)
    models = [LogisticRegression(C=C, max_iter=500).fit(inputs, training["liked"]) for C in (0.3, 0.5, 1, 2)]
    return auc(max(models, key=lambda model: auc(model, validation)), test)
