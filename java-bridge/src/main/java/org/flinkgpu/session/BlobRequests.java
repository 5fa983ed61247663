package org.flinkgpu.session;

import java.util.Collection;
import java.util.concurrent.CancellationException;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;

/**
 * How a job that is being submitted asks its Python client to put large blobs in the persist
 * folder. The client's side is {@code operators/shared_blobs.py}.
 */
public final class BlobRequests {
  private String wanted;
  private String places;
  private boolean isClosed;

  /** Null, or the file of each digest, as JSON. */
  public synchronized String wanted() {
    return wanted;
  }

  /** Where each digest now lies, as JSON. */
  public synchronized void answer(String placesJson) {
    wanted = null;
    places = placesJson;
    notifyAll();
  }

  /** The client has stopped answering. */
  public synchronized void close() {
    isClosed = true;
    notifyAll();
  }

  synchronized JsonNode ask(Collection<Blob> blobs) throws InterruptedException {
    ObjectNode files = Json.object();
    blobs.forEach(blob -> files.put(blob.digest(), blob.path()));
    wanted = files.toString();
    while (wanted != null) {
      if (isClosed) {
        throw new CancellationException();
      }
      wait();
    }
    return Json.parse(places);
  }
}
