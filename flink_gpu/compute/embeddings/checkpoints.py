"""Finding the checkpoint that a graph's trainer may resume. It is a model with further parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.model_files import MODEL
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.resuming import changed_settings, check_resumable
from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.errors import UsageError
from flink_gpu.storage.part_folders import Contents, PartFolder

# These change how long or how fast a run goes, but not what it learns.
_FREE_SETTINGS: tuple[str, ...] = ("epochs", "patience", "checkpoint_every", "gpu_precision", "fused")
# These change the order of an epoch's edges at most.
_FREE_SETTINGS += ("memory_budget", "device_budget", "placement", "buffer_partitions", "swap_dir")


class Checkpoints:
    """The checkpoint of one run's folder. `fingerprint` identifies its training and validation data."""

    def __init__(self, request: TrainingRequest, fingerprint: str) -> None:
        self._request, self._fingerprint = request, fingerprint

    @property
    def folder(self) -> PartFolder:
        return _folder_of(self._request)

    def description(self, *, finished: bool) -> dict[str, Any]:
        marks = {"fingerprint": self._fingerprint, "finished": finished, "run": self._request.run_id}
        return {"checkpoint": marks}

    def to_resume(
        self, config: TrainingConfig, settings: Sequence[Settings], task: str | None = None
    ) -> Contents | None:
        """The checkpoint to go on from, if any. A run that starts afresh may not replace an unfinished one.

        `settings` are those that the manifest records, with an encoder's among them if there is one.
        """
        if not self._request.keeps_checkpoints or not self.folder.exists():
            return None
        contents, path = self.folder.open(), self.folder.path
        with contents.interpreting():
            manifest = contents.manifest
            marks, epochs = manifest["checkpoint"], len(manifest["history"])
            is_finished, is_same_data = marks["finished"], marks["fingerprint"] == self._fingerprint
            stored = {**manifest["config"], **manifest.get("encoder", {}).get("settings", {})}
        if not self._request.resumes(marks.get("run")):
            if is_finished:
                return None
            raise UsageError(
                f"{path} holds an unfinished run, at epoch {epochs}. "
                "Resume it (resume=True, --resume), delete that folder, or choose another output."
            )
        has_encoder = any("encoder" in each.names() for each in settings)
        if ("encoder" in manifest, manifest.get("task")) != (has_encoder, task):
            raise UsageError(
                f"{path} is of another kind of model, {'with' if 'encoder' in manifest else 'without'} an "
                "encoder. Resume it as it was started, or choose another output."
            )
        # The partitions are part of the fingerprint.
        has_other_data = not is_same_data and stored.get("partitions") == config.partitions
        check_resumable(
            path,
            [change for each in settings for change in changed_settings(stored, each, _FREE_SETTINGS)],
            f"{'labels, features or ' * has_encoder}training, validation or known edges"
            if has_other_data
            else None,
            f"train into a new folder with warm_start={str(path)!r}, which matches vectors by name",
        )
        if epochs > (config.epochs or 0):
            raise UsageError(f"{path} is at epoch {epochs}, beyond epochs={config.epochs}. Raise epochs.")
        contents.check_sizes()
        return contents


def with_resumed(name: str, config: TrainingConfig, request: TrainingRequest) -> TrainingConfig:
    """With the setting `name` as in the checkpoint that the run will resume, unless the user chose it."""
    may_resume = request.resume or request.attempt
    if not (may_resume and (request.output or request.scratch) and _folder_of(request).exists()):
        return config
    with (contents := _folder_of(request).open()).interpreting():
        is_resumed = request.resumes(contents.manifest["checkpoint"].get("run"))
        return config.filled({name: contents.manifest["config"].get(name)} if is_resumed else {})


def _folder_of(request: TrainingRequest) -> PartFolder:
    return MODEL.at(request.folder / "checkpoint")
