package org.flinkgpu.sql.models;

import java.time.Duration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.flinkgpu.sql.calls.Stage;

/**
 * How a trained model keeps up with its folder.
 *
 * @param refresh the time within which it moves to a new version, or null for never
 * @param versionColumn the output that says which version scored a row, or null
 */
public record Following(Duration refresh, String versionColumn) {
  public static final Following NONE = new Following(null, null);

  /** Tells a stage of {@link ModelFile#TRAINED}. */
  public void addTo(Stage stage) {
    ObjectNode constants = (ObjectNode) stage.constants();
    if (refresh != null) {
      constants.put("refresh", refresh.toMillis() / 1e3);
    }
    if (versionColumn != null) {
      constants.put("version_column", versionColumn);
    }
  }
}
