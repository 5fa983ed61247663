"""The models that SQL and Java name by a path. The Java side is `sql/models/ModelFile.java`.

Each class is built once for each worker and `version`.
"""

from collections.abc import Mapping, Sequence

Columns = Sequence[Mapping[str, str]]

SHARED_PATH = "Every TaskManager must see the model at this path."
