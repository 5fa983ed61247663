package org.flinkgpu.jobs;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import org.flinkgpu.session.BlobRequests;

/**
 * Work that a Python client waits for in short steps, and so can interrupt. The client holds it
 * before it starts, so that Ctrl-C cannot come between the two.
 */
public final class Background<T> {
  private final FutureTask<T> work;
  private final Thread thread;
  private final BlobRequests requests;

  /** {@code requests} is null, or what the client answers between its steps. */
  public Background(Callable<T> work, BlobRequests requests) {
    this.requests = requests;
    this.work = new FutureTask<>(work);
    thread = new Thread(this.work, "gpu-job");
  }

  public void start() {
    thread.start();
  }

  /** Whether the work ended, well or badly, within the time. */
  public boolean awaitEnd(long millis) throws InterruptedException {
    thread.join(millis);
    return work.isDone();
  }

  public T result() throws Throwable {
    try {
      return work.get();
    } catch (ExecutionException failure) {
      throw failure.getCause();
    }
  }

  /** Over py4j, a reply of more than 8 KB waits 40 ms for an acknowledgement. */
  public void writeResult(String file) throws Throwable {
    Files.writeString(Path.of(file), result().toString());
  }

  /** Interrupts the work unless it has ended, and waits until it has cancelled its job. */
  public void stop() throws InterruptedException {
    work.cancel(true);
    if (requests != null) {
      requests.close();
    }
    thread.join();
  }
}
