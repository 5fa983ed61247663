"""Train ALS on MovieLens, measure it on held-out ratings, and recommend films to one user.

python examples/movie_recommendations.py FOLDER     # with GroupLens's ratings.csv and movies.csv
"""

import sys
from pathlib import Path

import numpy as np

import flink_gpu as gpu

if len(sys.argv) != 2:
    sys.exit(__doc__)

folder = Path(sys.argv[1])
t_env = gpu.environment(parallelism=2)
t_env.create_temporary_view("ratings", gpu.read_csv(t_env, folder / "ratings.csv"))
t_env.create_temporary_view("movies", gpu.read_csv(t_env, folder / "movies.csv"))
split = "SELECT userId, movieId, rating FROM ratings WHERE MOD(`timestamp`, 5) {} 0"
train, test = gpu.persist(t_env.sql_query(split.format("<>"))), t_env.sql_query(split.format("="))

model = gpu.recommend.als(train, rank=32, user="userId", item="movieId")
scored = gpu.to_arrow(model.predict(test))
errors = scored["score"].to_numpy() - scored["rating"].to_numpy()
print(f"Held-out RMSE: {np.sqrt(np.mean(errors**2)):.3f}")

t_env.create_temporary_view("best", model.recommend(5, users=1))
titles = "SELECT title, score FROM best JOIN movies ON best.movieId = movies.movieId ORDER BY score DESC"
print("For user 1:")
for row in gpu.to_arrow(t_env.sql_query(titles)).to_pylist():
    print(f"  {row['score']:.2f}  {row['title']}")
