package org.flinkgpu.session;

import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.JobID;
import org.apache.flink.api.common.cache.DistributedCache;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.streaming.api.graph.StreamGraph;
import org.apache.flink.util.CompressionUtils;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;
import org.flinkgpu.routing.Routing;

/**
 * A job's {@code python.archives}, {@code python.requirements} and {@code python.pythonpath}.
 *
 * <p>The files travel in Flink's distributed cache. A TaskManager unpacks and installs each set
 * once, for a pool of workers of its own.
 */
public final class Dependencies {
  private static final String SHIPPED = "$internal.flink-gpu.dependencies";
  private static final String ARCHIVES = "python.archives";
  private static final String REQUIREMENTS = "python.requirements";
  private static final String PACKAGES = "site-packages";
  private static final int MOST_PIP_OUTPUT = 3000;

  private record Archive(String file, String folder) {}

  private final Configuration job;
  private final DistributedCache cache;

  Dependencies(Configuration job, DistributedCache cache) {
    this.job = job;
    this.cache = cache;
  }

  /** Adds the files to a job that is about to be submitted. */
  public static void ship(StreamGraph graph) {
    Configuration job = graph.getJobConfiguration();
    List<String> files = new ArrayList<>(requirements(job));
    archives(job).forEach(archive -> files.add(archive.file()));
    if (files.isEmpty()) {
      return;
    }
    ObjectNode shipped = Json.object().put("digest", UserCode.digestOf(files));
    ObjectNode keys = shipped.putObject("keys");
    files.forEach(file -> keys.put(file, register(graph, file)));
    job.setString(SHIPPED, shipped.toString());
  }

  /** Whether a relative path leads into one of the archives. */
  public static boolean isInArchive(String path, Configuration job) {
    Path place = Path.of(path).normalize();
    return archives(job).stream().anyMatch(archive -> place.startsWith(archive.folder()));
  }

  boolean holds(String path) {
    return path != null && isInArchive(path, job);
  }

  /** Changes with anything that a worker would see differently. Empty where there is nothing. */
  String key() {
    String pythonPath = job.getString("python.pythonpath", "");
    if (archives(job).isEmpty() && requirements(job).isEmpty()) {
      return pythonPath;
    }
    List<String> folders = archives(job).stream().map(Archive::folder).toList();
    return shipped().get("digest").asText() + folders + pythonPath;
  }

  /**
   * Unpacks and installs into {@code folder}, and has {@code process} use the result.
   *
   * @param python an absolute path, or one that leads into an archive
   */
  void prepare(Path folder, Path python, ProcessBuilder process)
      throws IOException, InterruptedException {
    Path home = Files.createDirectories(workingFolder(folder));
    for (Archive archive : archives(job)) {
      String target = home.resolve(archive.folder()).toString();
      try {
        CompressionUtils.extractFile(local(archive.file()), target, archive.file());
      } catch (IOException failure) {
        throw GpuException.setup(
            String.format(
                "%s in %s cannot be unpacked (%s). Give a zip, jar, tar or tar.gz file.",
                archive.file(), ARCHIVES, failure.getMessage()));
      }
      process.directory(home.toFile());
    }
    if (!Files.isExecutable(home.resolve(python))) {
      throw GpuException.setup(
          String.format(
              "%s holds no executable '%s'. Check python.executable, and that the archive keeps"
                  + " permissions.",
              ARCHIVES, python));
    }
    prepend(process, "PYTHONPATH", job.getString("python.pythonpath", ""));
    if (!requirements(job).isEmpty()) {
      install(home.resolve(python), folder.resolve(PACKAGES), process);
    }
  }

  /** Where the archives lie, which is the workers' current directory if there are any. */
  static Path workingFolder(Path folder) {
    return folder.resolve("archives");
  }

  static void prepend(ProcessBuilder process, String variable, String path) {
    if (path != null && !path.isEmpty()) {
      process.environment().merge(variable, path, (old, added) -> added + ":" + old);
    }
  }

  private void install(Path python, Path target, ProcessBuilder workers)
      throws IOException, InterruptedException {
    List<String> files = requirements(job);
    List<String> command = new ArrayList<>(List.of(python.toString(), "-m", "pip", "install"));
    command.addAll(List.of("--target", target.toString(), "--requirement", local(files.get(0))));
    if (files.size() > 1) {
      command.addAll(List.of("--no-index", "--find-links", local(files.get(1))));
    }
    Path log = target.resolveSibling("pip.log");
    Process pip =
        new ProcessBuilder(command)
            .directory(workers.directory())
            .redirectInput(new File("/dev/null"))
            .redirectErrorStream(true)
            .redirectOutput(log.toFile())
            .start();
    try {
      if (pip.waitFor() != 0) {
        String output = new String(Files.readAllBytes(log), StandardCharsets.UTF_8).strip();
        throw GpuException.setup(
            String.format(
                "pip could not install %s on a TaskManager. Correct the file, or ship the packages"
                    + " as %s=file#folder.%n%s",
                files.get(0),
                REQUIREMENTS,
                output.substring(Math.max(0, output.length() - MOST_PIP_OUTPUT))));
      }
    } finally {
      pip.destroyForcibly();
    }
    prepend(workers, "PYTHONPATH", target.toString());
    prepend(workers, "PATH", target.resolve("bin").toString());
  }

  private String local(String file) {
    return cached(shipped().get("keys").get(file).asText());
  }

  /** The TaskManager's copy of a file in the job's distributed cache. */
  String cached(String key) {
    return cache.getFile(key).toString();
  }

  private JsonNode shipped() {
    if (!job.containsKey(SHIPPED)) {
      throw GpuException.setup(
          String.format(
              "%s and %s do not reach the workers of this job. %s",
              ARCHIVES, REQUIREMENTS, Routing.HOW_TO_ENABLE));
    }
    return Json.parse(job.getString(SHIPPED, null));
  }

  /** The file's key in the cache. A Python UDF of the same job may have put it there already. */
  private static String register(StreamGraph graph, String file) {
    for (var entry : graph.getUserArtifacts().entrySet()) {
      if (entry.getValue().filePath.equals(file)) {
        return entry.getKey();
      }
    }
    String key = "flink-gpu-" + UserCode.shortDigest(file);
    var entries = Map.of(key, new DistributedCache.DistributedCacheEntry(file, false));
    // The job has no id yet. Flink 2.2 only names a temporary folder after it.
    entries = FlinkInternals.PREPARE_ARTIFACTS.beside(graph, entries, new JobID());
    entries.forEach(graph::addUserArtifact);
    return key;
  }

  private static List<Archive> archives(Configuration job) {
    List<Archive> archives = new ArrayList<>();
    for (String entry : job.getString(ARCHIVES, "").split(",")) {
      String[] parts = entry.strip().split("#", 2);
      if (!parts[0].isEmpty()) {
        archives.add(
            new Archive(parts[0], parts.length > 1 ? parts[1] : new File(parts[0]).getName()));
      }
    }
    return archives;
  }

  /** The requirements file, then the folder of their packages if there is one. */
  private static List<String> requirements(Configuration job) {
    String value = job.getString(REQUIREMENTS, "").strip();
    return value.isEmpty() ? List.of() : List.of(value.split("#", 2));
  }
}
