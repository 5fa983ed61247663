package org.flinkgpu.sql.cache;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.UUID;
import java.util.stream.Stream;
import org.apache.flink.configuration.ReadableConfig;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.GpuOptions;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Plans;

/** The folder of persisted tables, as this client sees it. See {@code storage/location.py}. */
public final class TableFolder {
  private static final String IDENTITY = "identity-";

  private final String setting;

  public TableFolder(ReadableConfig settings) {
    String given = settings.toMap().get("gpu.persist.dir");
    setting = given == null ? null : GpuOptions.absolute(given.strip());
  }

  /** The value of {@code gpu.persist.dir}, or null. */
  String setting() {
    return setting;
  }

  /** Empty for a URI, which only Python opens. */
  Optional<Path> path() {
    String home =
        Objects.requireNonNullElse(System.getenv("HOME"), System.getProperty("user.home"));
    if (setting == null) {
      Path data = Path.of(System.getenv().getOrDefault("XDG_DATA_HOME", ""));
      Path folder =
          (data.isAbsolute() ? data : Path.of(home, ".local/share")).resolve("flink-gpu/tables");
      Path former = Path.of(home, ".cache/flink-gpu/tables"); // Until a worker has moved it.
      return Optional.of(Files.exists(former) && !Files.exists(folder) ? former : folder);
    }
    if (setting.startsWith("file://")) {
      return Optional.of(Path.of(java.net.URI.create(setting).getPath()));
    }
    if (setting.equals("~") || setting.startsWith("~/")) {
      return Optional.of(Path.of(home, setting.substring(1)));
    }
    return Optional.of(Path.of(setting)).filter(Path::isAbsolute);
  }

  /** The spec, with what lets its worker refuse a folder of the same path on another machine. */
  public SessionSpec identifiedIn(SessionSpec spec) {
    return path()
        .map(TableFolder::identityOf)
        .map(identity -> Json.object().put("setting", setting).put("identity", identity))
        .map(folder -> Plans.edited(spec, plan -> plan.set("folder", folder)))
        .orElse(spec);
  }

  /** The names in a folder, which need not exist. */
  static List<String> namesIn(Path folder) throws IOException {
    try (Stream<Path> files = Files.list(folder)) {
      return files.map(file -> file.getFileName().toString()).sorted().toList();
    } catch (NoSuchFileException absent) {
      return List.of();
    }
  }

  private static String identityOf(Path folder) {
    try {
      for (String name : namesIn(folder)) {
        if (name.startsWith(IDENTITY)) {
          return name;
        }
      }
      Path created = Files.createDirectories(folder).resolve(IDENTITY + UUID.randomUUID());
      return Files.createFile(created).getFileName().toString();
    } catch (IOException failure) {
      throw GpuException.storage(
          String.format(
              "This client cannot use %s (%s). Set gpu.persist.dir to a folder that the client and"
                  + " every TaskManager share, or to an s3:// or hdfs:// URI.",
              folder, failure));
    }
  }
}
