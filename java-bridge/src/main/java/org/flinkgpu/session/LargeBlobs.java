package org.flinkgpu.session;

import java.io.IOException;
import java.io.ObjectOutputStream;
import java.io.OutputStream;
import java.util.HashSet;
import java.util.Set;
import org.apache.flink.api.common.cache.DistributedCache.DistributedCacheEntry;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.streaming.api.graph.StreamNode;

/**
 * The large blobs of one job, which travel outside its graph. An embedded job's workers open the
 * client's files. On a cluster, a job that needs the persist folder anyway finds them there, and so
 * do later ones. Any other job may outlive its client, and has them in Flink's distributed cache.
 */
public final class LargeBlobs {
  private static final String KEY = "$internal.flink-gpu.blob.";
  private static final String SHARED = "$internal.flink-gpu.shared-blobs";

  private final Set<Blob> blobs;
  private final boolean isEmbedded;

  private LargeBlobs(Set<Blob> blobs, boolean isEmbedded) {
    this.blobs = blobs;
    this.isEmbedded = isEmbedded;
  }

  /**
   * Adds the files to a job that is about to be submitted. They stay open while the result is held.
   *
   * @param client null, or a client that puts them in the persist folder
   */
  public static LargeBlobs ship(StreamGraph graph, Configuration settings, BlobRequests client)
      throws IOException, InterruptedException {
    Set<Blob> blobs = Blob.isAnyOpen() ? within(graph) : Set.of();
    Configuration job = graph.getJobConfiguration();
    if (Targets.isEmbedded(settings)) {
      blobs.forEach(blob -> job.setString(KEY + blob.digest(), blob.path()));
    } else if (client != null && !blobs.isEmpty()) {
      job.setString(SHARED, client.ask(blobs).toString());
    } else {
      for (Blob blob : blobs) {
        graph.addUserArtifact(KEY + blob.digest(), new DistributedCacheEntry(blob.path(), false));
      }
    }
    return new LargeBlobs(blobs, Targets.isEmbedded(settings));
  }

  /** Whether the job's tasks open this JVM's files. */
  public boolean areReadFromHere() {
    return isEmbedded && !blobs.isEmpty();
  }

  /** Tells the task's worker where it finds the blob. */
  static void locate(Blob blob, TaskIdentity task, ObjectNode header) {
    String key = KEY + blob.digest();
    Configuration job = task.settings();
    header.put("digest", blob.digest());
    if (job.containsKey(SHARED)) {
      header.set("shared", Json.parse(job.getString(SHARED, null)).get(blob.digest()));
    } else {
      header.put(
          "file",
          job.containsKey(key) ? job.getString(key, null) : task.dependencies().cached(key));
    }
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
