package org.flinkgpu.session;

import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.LinkOption;
import java.nio.file.Path;
import java.nio.file.attribute.PosixFilePermission;
import java.nio.file.attribute.PosixFilePermissions;
import java.time.Duration;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import org.apache.flink.util.FileUtils;
import org.flinkgpu.GpuException;

/**
 * Finds this JVM's supervisor, which owns its workers, and starts one where there is none.
 *
 * <p>Statics do not outlive a job's class loader, so the supervisor is found by its socket.
 */
final class WorkerPool {
  private static final Set<PosixFilePermission> PRIVATE =
      PosixFilePermissions.fromString("rwx------");
  private static final String SHIPPED = "shipped";
  private static final Path SELF = Path.of("/proc/self");

  private WorkerPool() {}

  /** Connects to the supervisor. {@code packagePath} locates a package that is not installed. */
  static Channel connect(
      String python, String packagePath, Dependencies dependencies, Duration timeout)
      throws IOException, InterruptedException {
    Path interpreter = dependencies.holds(python) ? Path.of(python) : locate(python);
    Path folder = folder(interpreter, dependencies.key());
    if (dependencies.key().isEmpty()) {
      return connect(folder, interpreter, packagePath, dependencies, timeout);
    }
    // One subtask unpacks for all. An interned string is the same in every job's class loader.
    synchronized (folder.toString().intern()) {
      return connect(folder, interpreter, packagePath, dependencies, timeout);
    }
  }

  private static Channel connect(
      Path folder,
      Path interpreter,
      String packagePath,
      Dependencies dependencies,
      Duration timeout)
      throws IOException, InterruptedException {
    long deadline = 0;
    Process starting = null;
    while (true) {
      ensurePrivate(folder);
      try {
        return new Channel(folder.resolve("pool.sock"));
      } catch (IOException notListening) {
        // Of several supervisors started at once, all but the lock's holder exit with 0.
        if (starting == null) {
          starting = start(interpreter, folder, packagePath, dependencies);
          deadline = System.nanoTime() + timeout.toNanos();
        } else if (!starting.isAlive() && starting.exitValue() != 0) {
          discard(folder);
          throw startFailure(interpreter, starting);
        } else if (System.nanoTime() > deadline) {
          starting.destroyForcibly();
          throw GpuException.worker(
              String.format(
                  "%s did not start within %d s. Raise gpu.worker.start-timeout if the machine is"
                      + " overloaded.",
                  interpreter, timeout.toSeconds()));
        }
        TimeUnit.MILLISECONDS.sleep(10);
      }
    }
  }

  private static Path locate(String python) {
    String directories = python.contains("/") ? "" : System.getenv().getOrDefault("PATH", "");
    for (String directory : directories.split(File.pathSeparator)) {
      Path candidate = Path.of(directory).resolve(python).toAbsolutePath();
      if (Files.isRegularFile(candidate) && Files.isExecutable(candidate)) {
        return candidate;
      }
    }
    throw GpuException.setup(
        String.format(
            "The TaskManager has no Python at '%s'. Install Python 3.11 or 3.12 with flink-gpu %s"
                + " there, and point gpu.python.executable at it.",
            python, GpuOptions.VERSION));
  }

  private static Path folder(Path interpreter, String dependencies) throws IOException {
    String stat = Files.readString(SELF.resolve("stat"), StandardCharsets.ISO_8859_1);
    String startTime = stat.substring(stat.lastIndexOf(')') + 2).split(" ")[19];
    // The folder tells virtual environments apart; the real path joins python and python3.
    String python =
        interpreter.isAbsolute()
            ? interpreter.getParent().toRealPath() + "\n" + interpreter.toRealPath()
            : interpreter.toString();
    String key = python + "\n" + GpuOptions.VERSION + dependencies;
    String name =
        String.format(
            "flink-gpu-%d-%s-%s",
            ProcessHandle.current().pid(), startTime, UserCode.shortDigest(key));
    return Path.of(
        Objects.requireNonNullElse(System.getenv("FLINK_GPU_RUNTIME_DIR"), "/tmp"), name);
  }

  private static void ensurePrivate(Path folder) throws IOException {
    try {
      Files.createDirectory(folder, PosixFilePermissions.asFileAttribute(PRIVATE));
    } catch (FileAlreadyExistsException existing) {
      Object owner = Files.getAttribute(folder, "unix:uid", LinkOption.NOFOLLOW_LINKS);
      if (!owner.equals(Files.getAttribute(SELF, "unix:uid"))
          || !Files.getPosixFilePermissions(folder, LinkOption.NOFOLLOW_LINKS).equals(PRIVATE)) {
        throw GpuException.setup(folder + " is not private to this user. Remove it.");
      }
    } catch (IOException failure) {
      throw GpuException.setup(
          "Cannot create " + folder + ". Set FLINK_GPU_RUNTIME_DIR to a writable local folder.");
    }
  }

  private static Process start(
      Path interpreter, Path folder, String packagePath, Dependencies dependencies)
      throws IOException, InterruptedException {
    ProcessBuilder builder =
        new ProcessBuilder()
            .redirectInput(new File("/dev/null"))
            .redirectOutput(ProcessBuilder.Redirect.INHERIT);
    builder.environment().put("PYTHONSAFEPATH", "1");
    Dependencies.prepend(builder, "PYTHONPATH", packagePath);
    Path shipped = folder.resolve(SHIPPED);
    String python = Dependencies.workingFolder(shipped).resolve(interpreter).toString();
    String pid = Long.toString(ProcessHandle.current().pid());
    builder.command(python, "-m", "flink_gpu.worker.supervisor", folder.toString(), pid);
    try {
      if (!dependencies.key().isEmpty()) {
        FileUtils.deleteDirectory(shipped.toFile());
        dependencies.prepare(shipped, interpreter, builder);
        builder.command().add("--exit-when-idle");
      }
      return builder.start();
    } catch (IOException | InterruptedException | GpuException failure) {
      discard(folder);
      throw failure;
    }
  }

  private static void discard(Path folder) {
    try {
      FileUtils.deleteDirectory(folder.resolve(SHIPPED).toFile());
      Files.deleteIfExists(folder);
    } catch (IOException inUse) {
      // Another subtask's supervisor has moved in, and will clean up.
    }
  }

  private static GpuException startFailure(Path interpreter, Process process) throws IOException {
    String output = new String(process.getErrorStream().readAllBytes(), StandardCharsets.UTF_8);
    if (output.contains("No module named") && output.contains("flink_gpu")) {
      return GpuException.setup(
          String.format(
              "The TaskManager's Python, %s, lacks the flink-gpu package. Install version %s there,"
                  + " or point gpu.python.executable at a Python that has it.",
              interpreter, GpuOptions.VERSION));
    }
    return GpuException.setup(
        String.format(
            "The TaskManager's Python, %s, cannot run flink-gpu %s (exit code %d). It must be"
                + " Python 3.11 or 3.12.%n%s",
            interpreter, GpuOptions.VERSION, process.exitValue(), output.strip()));
  }
}
