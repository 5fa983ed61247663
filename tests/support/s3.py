"""An S3 server on loopback, or on a host of `tests.support.hosts`."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.hosts import free_port
from tests.support.sessions import eventually


@contextmanager
def s3_server(host=None):
    """Yields the URI of a folder in its bucket, and a function that lists the bucket's keys.

    With a host, only the hosts of its network reach the URI. The function works from the test too.
    """
    boto3 = pytest.importorskip("boto3")
    address, prefix = (host.address, host.prefix) if host else ("127.0.0.1", [])
    call = host.call if host else lambda function: function()

    def is_listening():
        with socket.socket() as knock:
            return knock.connect_ex((address, port)) == 0

    def list_keys():
        return [item["Key"] for item in client.list_objects_v2(Bucket="bucket").get("Contents", ())]

    port = call(lambda: free_port(address))
    command = [*prefix, sys.executable, "-m", "moto.server", "-H", address, "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: call(is_listening), 60)
            keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret", "region_name": "us-east-1"}
            direct = boto3.session.Config(proxies={})
            client = boto3.client("s3", endpoint_url=f"http://{address}:{port}", config=direct, **keys)
            call(lambda: client.create_bucket(Bucket="bucket"))
            uri = f"s3://key:secret@bucket/tables?region=us-east-1&scheme=http&endpoint_override={address}:{port}"
            yield uri, lambda: call(list_keys)
        finally:
            server.kill()
