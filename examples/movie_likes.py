"""Train DeepFM on MovieLens, with each film's genres as a list, and rank films for one user.

python examples/movie_likes.py FOLDER     # with GroupLens's ratings.csv and movies.csv
"""

import sys
from pathlib import Path

import flink_gpu as gpu

if len(sys.argv) != 2:
    sys.exit(__doc__)

folder = Path(sys.argv[1])
t_env = gpu.environment(parallelism=2)
t_env.create_temporary_view("ratings", gpu.read_csv(t_env, folder / "ratings.csv"))
t_env.create_temporary_view("titles", gpu.read_csv(t_env, folder / "movies.csv"))
movies = r"""
    SELECT movieId, title, SPLIT(genres, '|') AS genres,
           CAST(REGEXP_EXTRACT(title, '\((\d{4})\)\s*$', 1) AS INT) AS released
    FROM titles
"""
t_env.create_temporary_view("movies", t_env.sql_query(movies))
split = """
    SELECT userId, movies.*, rating >= 4 AS liked
    FROM ratings JOIN movies ON ratings.movieId = movies.movieId
    WHERE MOD(`timestamp`, 10) {}
"""
training, validation, test = (t_env.sql_query(split.format(lots)) for lots in ("< 8", "= 8", "= 9"))

model = gpu.recommend.train(
    training,
    label="liked",
    dense=["released"],
    categorical=["userId", "movieId", "genres"],
    model="deepfm",
    validation=validation,
)
print(f"Test AUC {model.evaluate(test).auc:.3f}")

unrated = (
    "SELECT 1 AS userId, * FROM movies WHERE movieId NOT IN (SELECT movieId FROM ratings WHERE userId = 1)"
)
t_env.create_temporary_view("scored", model.predict(t_env.sql_query(unrated)))
print("For user 1:")
for row in gpu.to_arrow(t_env.sql_query("SELECT * FROM scored ORDER BY score DESC LIMIT 5")).to_pylist():
    print(f"  {row['score']:.2f}  {row['title']}")
