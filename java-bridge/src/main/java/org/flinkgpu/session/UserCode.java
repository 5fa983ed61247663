package org.flinkgpu.session;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.Comparator;
import java.util.HexFormat;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.fs.FileStatus;
import org.apache.flink.core.fs.Path;
import org.flinkgpu.GpuException;

/**
 * The files of {@code python.files}, as they were when the job was planned.
 *
 * @param archive a zip with a numbered folder for each entry; empty where there are none
 */
public record UserCode(byte[] archive) implements Serializable {

  public static UserCode from(Configuration configuration) {
    String files = configuration.getString("python.files", "");
    if (files.isBlank()) {
      return new UserCode(new byte[0]);
    }
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try (ZipOutputStream zip = new ZipOutputStream(bytes)) {
      int index = 0;
      for (String file : files.split(",")) {
        Path path = new Path(file.strip());
        add(zip, path.getFileSystem().getFileStatus(path), index++ + "/");
      }
    } catch (IOException failure) {
      throw GpuException.usage("An entry of python.files cannot be read: " + failure.getMessage());
    }
    return new UserCode(bytes.toByteArray());
  }

  /** Changes whenever a file's name or contents do. */
  public String digest() {
    return archive.length == 0 ? "" : shortDigest(archive);
  }

  static String shortDigest(String text) {
    return shortDigest(text.getBytes(StandardCharsets.UTF_8));
  }

  private static String shortDigest(byte[] bytes) {
    try {
      return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(bytes), 0, 8);
    } catch (NoSuchAlgorithmException impossible) {
      throw new AssertionError(impossible);
    }
  }

  private static void add(ZipOutputStream zip, FileStatus status, String parent)
      throws IOException {
    Path path = status.getPath();
    String name = parent + path.getName();
    if (!status.isDir()) {
      ZipEntry entry = new ZipEntry(name);
      entry.setTime(0); // Equal contents must give an equal digest.
      zip.putNextEntry(entry);
      try (InputStream contents = path.getFileSystem().open(path)) {
        contents.transferTo(zip);
      }
      return;
    }
    FileStatus[] children = path.getFileSystem().listStatus(path);
    Arrays.sort(children, Comparator.comparing(child -> child.getPath().getName()));
    for (FileStatus child : children) {
      String childName = child.getPath().getName();
      if (!childName.equals("__pycache__") && !(child.isDir() && childName.startsWith("."))) {
        add(zip, child, name + "/");
      }
    }
  }
}
