package org.flinkgpu.session;

import java.io.IOException;
import java.io.ObjectOutputStream;
import java.io.OutputStream;
import java.util.HashSet;
import java.util.Set;
import org.apache.flink.api.common.cache.DistributedCache.DistributedCacheEntry;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;

/**
 * The large blobs of one job, which travel outside its graph. An embedded job's workers open the
 * client's files. Any other job has them in Flink's distributed cache, once however many operators
 * and subtasks use them.
 */
public final class LargeBlobs {
  private static final String KEY = "$internal.flink-gpu.blob.";

  private final Set<Blob> blobs;
  private final boolean isEmbedded;

  private LargeBlobs(Set<Blob> blobs, boolean isEmbedded) {
    this.blobs = blobs;
    this.isEmbedded = isEmbedded;
  }

  /**
   * Adds the files to a job that is about to be submitted. They stay open while the result is held.
   */
  public static LargeBlobs ship(StreamGraph graph, Configuration settings) throws IOException {
    LargeBlobs found =
        new LargeBlobs(Blob.isAnyOpen() ? within(graph) : Set.of(), Targets.isEmbedded(settings));
    for (Blob blob : found.blobs) {
      if (found.isEmbedded) {
        graph.getJobConfiguration().setString(KEY + blob.digest(), blob.path());
      } else {
        graph.addUserArtifact(KEY + blob.digest(), new DistributedCacheEntry(blob.path(), false));
      }
    }
    return found;
  }

  /** Whether the job's tasks open this JVM's files. */
  public boolean areReadFromHere() {
    return isEmbedded && !blobs.isEmpty();
  }

  /** Where the task's worker finds the blob. */
  static String fileOf(Blob blob, TaskIdentity task) {
    String key = KEY + blob.digest();
    return task.settings().containsKey(key)
        ? task.settings().getString(key, null)
        : task.dependencies().cached(key);
  }

  /** A session may lie anywhere in an operator, so this looks at all that would be serialized. */
  private static Set<Blob> within(StreamGraph graph) throws IOException {
    Set<Blob> found = new HashSet<>();
    var search =
        new ObjectOutputStream(OutputStream.nullOutputStream()) {
          {
            enableReplaceObject(true);
          }

          @Override
          protected Object replaceObject(Object part) {
            if (part instanceof Blob blob && blob.digest() != null) {
              found.add(blob);
            }
            return part;
          }
        };
    for (StreamNode node : graph.getStreamNodes()) {
      search.writeObject(node.getOperatorFactory());
    }
    return found;
  }
}
