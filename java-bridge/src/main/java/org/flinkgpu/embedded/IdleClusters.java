package org.flinkgpu.embedded;

import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.util.concurrent.FutureUtils;

/**
 * The clusters that wait for a job. Each runs one at a time, so that jobs never compete for slots
 * or memory.
 */
final class IdleClusters {
  // Each holds 64 MB of network buffers.
  private static final int MOST = 4;

  private static final Deque<LastingCluster> IDLE = new ArrayDeque<>();
  private static final Set<Thread> USERS = new HashSet<>();
  private static final Thread MAIN =
      Thread.getAllStackTraces().keySet().stream()
          .filter(thread -> thread.getName().equals("main") && !thread.isDaemon())
          .findFirst()
          .orElse(null);

  private IdleClusters() {}

  /**
   * A cluster's threads would keep the JVM from exiting, so none waits longer than its users run.
   */
  static synchronized void keepForThisThread() {
    Thread user = Thread.currentThread().isDaemon() ? MAIN : Thread.currentThread();
    if (user != null && user.isAlive() && USERS.add(user)) {
      Thread watcher = new Thread(() -> outlive(user), "gpu-idle-clusters");
      watcher.setContextClassLoader(null);
      watcher.setDaemon(true);
      watcher.start();
    }
  }

  /** A running cluster with these settings, which is the caller's until it is given back. */
  static LastingCluster take(ClusterSettings settings) throws Exception {
    for (LastingCluster idle; (idle = poll(settings)) != null; idle.closeAsync()) {
      if (idle.isSound()) {
        return idle;
      }
    }
    return LastingCluster.start(settings);
  }

  static void giveBack(LastingCluster cluster) {
    LastingCluster spare = cluster;
    synchronized (IdleClusters.class) {
      if (!USERS.isEmpty() && cluster.settings().mayStayIdle()) {
        IDLE.addFirst(cluster);
        spare = IDLE.size() > MOST ? IDLE.removeLast() : null;
      }
    }
    if (spare != null) {
      spare.closeAsync();
    }
  }

  static CompletableFuture<Void> closeAll() {
    List<LastingCluster> unwanted;
    synchronized (IdleClusters.class) {
      unwanted = List.copyOf(IDLE);
      IDLE.clear();
    }
    return FutureUtils.completeAll(unwanted.stream().map(LastingCluster::closeAsync).toList());
  }

  private static synchronized LastingCluster poll(ClusterSettings settings) {
    LastingCluster found =
        IDLE.stream().filter(idle -> idle.settings().equals(settings)).findFirst().orElse(null);
    IDLE.remove(found);
    return found;
  }

  private static void outlive(Thread user) {
    try {
      user.join();
    } catch (InterruptedException toldToStop) {
      // Nobody would close the clusters later.
    }
    boolean wasLast;
    synchronized (IdleClusters.class) {
      wasLast = USERS.remove(user) && USERS.isEmpty();
    }
    if (wasLast) {
      closeAll();
    }
  }
}
