package org.flinkgpu.session;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.security.DigestOutputStream;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.Comparator;
import java.util.HexFormat;
import java.util.List;
import java.util.zip.Deflater;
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
    pack(List.of(files.split(",")), bytes, Deflater.DEFAULT_COMPRESSION, "python.files");
    return new UserCode(bytes.toByteArray());
  }

  /** The digest of files that may be too large to hold. */
  static String digestOf(List<String> files) {
    MessageDigest digest = sha256();
    OutputStream digesting = new DigestOutputStream(OutputStream.nullOutputStream(), digest);
    pack(files, digesting, Deflater.NO_COMPRESSION, "python.archives or python.requirements");
    return HexFormat.of().formatHex(digest.digest());
  }

  /** Changes whenever a file's name or contents do. */
  public String digest() {
    return archive.length == 0 ? "" : shortDigest(archive);
  }

  /** The text's SHA-256. */
  public static String digest(String text) {
    return digest(text.getBytes(StandardCharsets.UTF_8));
  }

  static String digest(byte[] bytes) {
    return HexFormat.of().formatHex(sha256().digest(bytes));
  }

  static String shortDigest(String text) {
    return shortDigest(text.getBytes(StandardCharsets.UTF_8));
  }

  private static String shortDigest(byte[] bytes) {
    return HexFormat.of().formatHex(sha256().digest(bytes), 0, 8);
  }

  private static MessageDigest sha256() {
    try {
      return MessageDigest.getInstance("SHA-256");
    } catch (NoSuchAlgorithmException impossible) {
      throw new AssertionError(impossible);
    }
  }

  private static void pack(List<String> files, OutputStream target, int level, String option) {
    try (ZipOutputStream zip = new ZipOutputStream(target)) {
      zip.setLevel(level);
      int index = 0;
      for (String file : files) {
        Path path = new Path(file.strip());
        add(zip, path.getFileSystem().getFileStatus(path), index++ + "/");
      }
    } catch (IOException failure) {
      throw GpuException.usage(
          "An entry of " + option + " cannot be read: " + failure.getMessage());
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
