import pyarrow as pa
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes, compressed as the name says, and returns the path."""

    def write(content, name="data.txt", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.output_stream(path) as stream:
            stream.write(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write
