package org.flinkgpu.embedded;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import javax.management.JMException;

/**
 * Gives closed clusters' buffers back to the system. Only a full collection frees them, which a
 * heap with room to spare never runs, and malloc then keeps their pages.
 */
final class NativeMemory {
  // A collection pauses every job, and each cluster leaves about 130 MB.
  private static final int CLUSTERS_WORTH_A_COLLECTION = 2;
  // Java frees the buffers on a thread of its own, after the collection.
  private static final long FREEING_MILLIS = 100;
  private static final AtomicInteger CLOSED = new AtomicInteger();

  private NativeMemory() {}

  static void noteClosedCluster() {
    if (CLOSED.incrementAndGet() % CLUSTERS_WORTH_A_COLLECTION == 0) {
      CompletableFuture.runAsync(System::gc)
          .thenRunAsync(
              NativeMemory::trim,
              CompletableFuture.delayedExecutor(FREEING_MILLIS, TimeUnit.MILLISECONDS));
    }
  }

  private static void trim() {
    try {
      JvmCommands.run("systemTrimNativeHeap");
    } catch (JMException unavailable) {
      // Before Java 17.0.9, later clusters use the pages again.
    }
  }
}
