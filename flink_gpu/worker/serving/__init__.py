"""What SQL and Java name: `algorithms`, and models by their path, as in `sql/models/ModelFile.java`.

Each model's class is built once for each worker and `version`.
"""

from collections.abc import Mapping, Sequence

Columns = Sequence[Mapping[str, str]]

SHARED_PATH = "Every TaskManager must see the model at this path."
