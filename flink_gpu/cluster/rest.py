"""Asking a JobManager's REST endpoint."""

from __future__ import annotations

import http.client
import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from flink_gpu.errors import SetupError


def ask(address: str, options: Mapping[str, Any], path: str) -> Any:
    """The JSON at `path`, from the cluster that has these Flink options."""
    texts = {key: str(value) for key, value in options.items()}
    if texts.get("security.ssl.rest.enabled", texts.get("security.ssl.enabled", "")).lower() == "true":
        from flink_gpu.operators.rest_client import rest_client

        with rest_client(texts | {"execution.target": "remote", "rest.retry.max-attempts": "0"}) as client:
            return json.loads(client.ask(path).toString())
    # Without TLS, this spares the command a JVM. Unlike urllib, it never asks a proxy.
    try:
        with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != http.client.OK:
                raise http.client.HTTPException(response.read().decode().partition("\\n")[0])
            return json.load(response)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise SetupError(f"The cluster at {address} cannot be asked: {error}.") from None
