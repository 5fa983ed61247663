package org.flinkgpu.routing;

import java.io.DataInputStream;
import java.io.IOException;
import java.util.List;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.apache.flink.runtime.checkpoint.Checkpoints;
import org.apache.flink.runtime.checkpoint.OperatorState;
import org.apache.flink.runtime.checkpoint.OperatorSubtaskState;
import org.apache.flink.runtime.jobgraph.SavepointRestoreSettings;
import org.apache.flink.runtime.state.filesystem.AbstractFsCheckpointStorageAccess;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The operators that the savepoint or checkpoint from which a job starts has a record of. */
public record Savepoint(String path, List<OperatorState> operators) {
  private static final Logger LOG = LoggerFactory.getLogger(Savepoint.class);
  private static final Pattern GPU_NAME = Pattern.compile("GPU\\[(.*?)](\\[\\d+])?");

  /** Empty where the job starts afresh, or only the cluster can read the savepoint. */
  public static Optional<Savepoint> toRestore(
      SavepointRestoreSettings settings, ClassLoader loader) {
    if (!settings.restoreSavepoint()) {
      return Optional.empty();
    }
    String path = settings.getRestorePath();
    try {
      var location = AbstractFsCheckpointStorageAccess.resolveCheckpointPointer(path);
      try (DataInputStream metadata =
          new DataInputStream(location.getMetadataHandle().openInputStream())) {
        var operators =
            Checkpoints.loadCheckpointMetadata(metadata, loader, location.getExternalPointer())
                .getOperatorStates();
        return Optional.of(new Savepoint(path, List.copyOf(operators)));
      }
    } catch (IOException unreadable) {
      LOG.warn(
          "This client cannot read {}, so Flink matches its state by position.", path, unreadable);
      return Optional.empty();
    }
  }

  /**
   * Whether the saved job ran this function without pushing anything past it. Pushing a projection
   * now could change the rows in the state of the operators before it.
   */
  public boolean ranUnplanned(String function) {
    List<Matcher> found =
        gpuNames().filter(name -> List.of(name.group(1).split(", ")).contains(function)).toList();
    return !found.isEmpty() && found.stream().allMatch(name -> name.group(2) == null);
  }

  boolean hasGpuOperators() {
    return gpuNames().findAny().isPresent();
  }

  static boolean isPlannedName(String name) {
    Matcher parts = GPU_NAME.matcher(name);
    return parts.matches() && parts.group(2) != null;
  }

  static String nameOf(OperatorState operator) {
    return operator.getOperatorName().orElse("");
  }

  static boolean holdsState(OperatorState operator) {
    return operator.isFullyFinished()
        || operator.getCoordinatorState() != null
        || operator.getStates().stream().anyMatch(OperatorSubtaskState::hasState);
  }

  private Stream<Matcher> gpuNames() {
    return operators.stream().map(each -> GPU_NAME.matcher(nameOf(each))).filter(Matcher::matches);
  }
}
