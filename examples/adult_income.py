"""Train Wide & Deep on the UCI Adult census rows, save it, and score the test rows in SQL.

python examples/adult_income.py FOLDER     # with adult.data and adult.test, each with a header line
"""

import sys
import tempfile
from pathlib import Path

import flink_gpu as gpu

if len(sys.argv) != 2:
    sys.exit(__doc__)

folder = Path(sys.argv[1])
t_env = gpu.environment(parallelism=2)
people, test = (gpu.read_csv(t_env, folder / name, nulls=["?"]) for name in ("adult.data", "adult.test"))

model = gpu.recommend.train(
    people,
    label="income",
    positive=">50K",
    dense=["age", "capital-gain", "capital-loss", "hours-per-week"],
    categorical=["education", "occupation", "relationship", "workclass"],
    crosses=[("education", "occupation")],
)
# The test file ends its labels with a full stop.
metrics = model.evaluate(test, positive=">50K.")
print(f"Test AUC {metrics.auc:.3f}, accuracy {metrics.accuracy:.1%}")

with tempfile.TemporaryDirectory() as saved:
    model.save(saved)
    t_env.create_temporary_view("people", test)
    t_env.execute_sql(f"""
        CREATE MODEL earner
        INPUT (age BIGINT, `capital-gain` BIGINT, `capital-loss` BIGINT, `hours-per-week` BIGINT,
               education STRING, occupation STRING, relationship STRING, workclass STRING)
        OUTPUT (score FLOAT)
        WITH ('provider' = 'gpu', 'trained' = '{saved}')
    """)
    best = t_env.sql_query("""
        SELECT occupation, AVG(score) AS chance
        FROM ML_PREDICT(TABLE people, MODEL earner, DESCRIPTOR(
            age, `capital-gain`, `capital-loss`, `hours-per-week`,
            education, occupation, relationship, workclass))
        GROUP BY occupation ORDER BY chance DESC LIMIT 3
    """)
    for row in gpu.to_arrow(best).to_pylist():
        print(f"  {row['chance']:.2f}  {row['occupation']}")
