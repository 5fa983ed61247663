"""Asking a JobManager's REST endpoint."""

from __future__ import annotations

import http.client
import json
from typing import Any


def ask_cluster(host: str, port: int | str, path: str) -> Any:
    """The JSON at `path`, or None where the cluster gives none."""
    connection = http.client.HTTPConnection(host, int(port), timeout=10)  # Unlike urllib, never a proxy.
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None
    except (OSError, http.client.HTTPException, ValueError):
        return None
    finally:
        connection.close()
