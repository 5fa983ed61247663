"""An S3 server on loopback."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.sessions import eventually


@contextmanager
def s3_server():
    """Yields the URI of a folder in its bucket, and a function that lists the bucket's keys."""
    boto3 = pytest.importorskip("boto3")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with socket.socket() as knock:
                eventually(lambda: knock.connect_ex(("127.0.0.1", port)) == 0, 60)
            keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret", "region_name": "us-east-1"}
            client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)
            client.create_bucket(Bucket="bucket")
            uri = f"s3://key:secret@bucket/tables?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
            yield (
                uri,
                lambda: [item["Key"] for item in client.list_objects_v2(Bucket="bucket").get("Contents", ())],
            )
        finally:
            server.kill()
