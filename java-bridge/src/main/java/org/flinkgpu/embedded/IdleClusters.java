package org.flinkgpu.embedded;

import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The clusters that wait for a job. Each runs one at a time, so that jobs never compete for slots
 * or memory.
 */
final class IdleClusters {
  private static final Logger LOG = LoggerFactory.getLogger(IdleClusters.class);

  // Each holds 64 MB of network buffers.
  private static final int MOST = 4;

  private static final Deque<LastingCluster> IDLE = new ArrayDeque<>();
  private static final Set<Thread> USERS = new HashSet<>();
  private static final Thread MAIN =
      Thread.getAllStackTraces().keySet().stream()
          .filter(thread -> thread.getName().equals("main") && !thread.isDaemon())
          .findFirst()
          .orElse(null);
  private static volatile Thread first;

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

  static synchronized void prepare(ClusterSettings settings) {
    if (first == null && settings.mayStayIdle()) {
      first = new Thread(() -> startIdle(settings), "gpu-first-cluster");
      first.setDaemon(true);
      first.start();
    }
  }

  /** A running cluster with these settings, which is the caller's until it is given back. */
  static LastingCluster take(ClusterSettings settings) throws Exception {
    awaitFirst();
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

  /** The idle clusters, with one that is still starting. */
  static List<LastingCluster> takeAll() {
    try {
      awaitFirst();
    } catch (InterruptedException toldToStop) {
      Thread.currentThread().interrupt();
    }
    synchronized (IdleClusters.class) {
      List<LastingCluster> all = List.copyOf(IDLE);
      IDLE.clear();
      return all;
    }
  }

  private static void awaitFirst() throws InterruptedException {
    if (first != null) {
      first.join();
    }
  }

  private static void startIdle(ClusterSettings settings) {
    try {
      giveBack(LastingCluster.start(settings));
    } catch (Exception failure) {
      LOG.debug("No cluster is started early. The first job will say why.", failure);
    }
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
      takeAll().forEach(LastingCluster::closeAsync);
    }
  }
}
