"""Telling a live process from a dead one whose id was reused."""

from __future__ import annotations

from pathlib import Path


def _status(pid: int) -> list[str] | None:
    """The fields of /proc/<pid>/stat that follow the name."""
    try:
        return Path(f"/proc/{pid}/stat").read_text("latin-1").rpartition(")")[2].split()
    except OSError:
        return None


def start_time(pid: int) -> int | None:
    """When the process started, in ticks since boot; None where it has ended."""
    status = _status(pid)
    return None if not status or status[0] in "ZX" else int(status[19])


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def birth_of(pid: int) -> str | None:
    """The boot and tick at which a process began. None once its last thread, and so its ports, are gone."""
    status = _status(pid)
    if not status or (status[0] in "ZX" and int(status[17]) <= 1):
        return None
    return f"{boot_id()}/{status[19]}"


def parent_of(pid: int) -> int:
    status = _status(pid)
    return int(status[1]) if status else 0


def is_stopped(pid: int) -> bool:
    """Whether a signal has suspended the process. One that a debugger holds does not count."""
    status = _status(pid)
    return bool(status and status[0] == "T")
