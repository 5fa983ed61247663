#!/bin/sh
# Flink's native Kubernetes mode and its operator start every container through this path.
exec /opt/venv/bin/python -I /opt/entrypoint.py "$@"
