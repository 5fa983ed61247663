"""An unbounded table to which a test adds rows, and which is idle in between."""

import itertools
import json
import time

import flink_gpu as gpu


class EventFolder:
    def __init__(self, path, columns):
        self.path, self._columns, self._numbers = path, columns, itertools.count()
        path.mkdir(parents=True)

    def add(self, table):
        """Flink skips a hidden file, so it sees this one whole."""
        name = f"{next(self._numbers):05}.json"
        (hidden := self.path / f".{name}").write_text(
            "".join(json.dumps(row) + "\n" for row in table.to_pylist())
        )
        hidden.rename(self.path / name)

    def table(self, t_env, name="events"):
        t_env.execute_sql(
            f"CREATE TEMPORARY TABLE IF NOT EXISTS {name} ({self._columns}) WITH ('connector' = "
            f"'filesystem', 'path' = '{self.path}', 'format' = 'json', 'source.monitor-interval' = '100 ms')"
        )
        return t_env.from_path(name)


def streaming(parallelism=1, **options):
    t_env = gpu.environment(parallelism, streaming=True)
    quick = {
        "execution.checkpointing.interval": "300 ms",
        "restart-strategy.exponential-delay.initial-backoff": "100 ms",
    }
    for key, value in (quick | options).items():
        t_env.get_config().set(key, value)
    return t_env


def until(condition, job=None, seconds=60):
    """The first true value of `condition`. A job that has failed meanwhile raises its error."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert job is None or job.is_running or not job.wait(), "The job has ended."
        assert time.monotonic() < deadline, "It did not come true in time."
        time.sleep(0.05)
    return value
