"""Fetching a file from the web, into memory."""

from __future__ import annotations

import http.client
import urllib.request

from flink_gpu.errors import StorageError

MOST_BYTES = 1 << 28
_TIMEOUT_SECONDS = 60


def fetch(url: str, advice: str) -> bytes:
    """Anything beyond `MOST_BYTES` is cut off, which the caller's checksum then shows."""
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return response.read(MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StorageError(f"Cannot download {url}: {error}. {advice}") from error
