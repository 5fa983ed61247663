"""Changing a local cluster while it runs."""


def add_task_manager(cluster):
    """Starts one more TaskManager, waits until it has registered, and returns its pid."""
    process = cluster._spawn_task_manager()
    cluster._await([process])
    return process.pid
