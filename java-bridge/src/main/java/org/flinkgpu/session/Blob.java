package org.flinkgpu.session;

import java.io.IOException;
import java.io.OutputStream;
import java.io.Serializable;
import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.stream.Stream;
import org.flinkgpu.GpuException;

/**
 * A function or its constants. A small one is its bytes. A large one is a file without a name, of
 * which a plan holds only the digest, so the JVM never reads it. {@link LargeBlobs} ships those.
 */
public final class Blob implements Serializable {
  private static final long serialVersionUID = 1L;
  private static final int LARGE_BYTES = 1 << 20;
  private static final int HEADER_BYTES = 64;
  // Only the collector closes a file, and a heap with room to spare would not run it for hours.
  private static final long BYTES_WORTH_A_COLLECTION = 256L << 20;
  private static final Map<String, WeakReference<Blob>> OPEN = new HashMap<>();
  private static long bytesSinceCollection;

  private final byte[] bytes;
  private final String digest;
  private final transient FileChannel file;
  private final transient String path;

  private Blob(byte[] bytes, String digest, FileChannel file, String path) {
    this.bytes = bytes;
    this.digest = digest;
    this.file = file;
    this.path = path;
  }

  /**
   * Bytes that a function takes as they are. Many become a file of one part, as in {@code
   * runtime/blobs.py}.
   */
  public static Blob of(byte[] bytes) {
    if (bytes.length < LARGE_BYTES) {
      return new Blob(bytes, null, null, null);
    }
    try {
      Path file = Files.createTempFile("flink-gpu-blob.", "");
      try {
        ByteBuffer header = ByteBuffer.allocate(HEADER_BYTES).order(ByteOrder.LITTLE_ENDIAN);
        try (OutputStream contents = Files.newOutputStream(file)) {
          contents.write(header.putLong(1).putLong(bytes.length).array());
          contents.write(bytes);
        }
        return open(UserCode.digest(bytes), file.toString());
      } finally {
        Files.delete(file);
      }
    } catch (IOException failure) {
      throw GpuException.setup(
          String.format(
              "A function's %,d bytes cannot be written to the temporary folder (%s). Free some space"
                  + " there, or set java.io.tmpdir to another.",
              bytes.length, failure.getMessage()));
    }
  }

  /** A small blob. A file is far faster than py4j. */
  public static Blob read(String path) throws IOException {
    return new Blob(Files.readAllBytes(Path.of(path)), null, null, null);
  }

  /** A large blob, which keeps the file open for as long as a plan or a job refers to it. */
  public static synchronized Blob open(String digest, String path) throws IOException {
    Blob known = find(digest);
    if (known != null) {
      return known;
    }
    if (bytesSinceCollection >= BYTES_WORTH_A_COLLECTION) {
      bytesSinceCollection = 0;
      System.gc();
    }
    FileChannel file = FileChannel.open(Path.of(path));
    bytesSinceCollection += file.size();
    Blob blob = new Blob(new byte[0], digest, file, ownPathOf(Path.of(path)));
    OPEN.put(digest, new WeakReference<>(blob));
    return blob;
  }

  static synchronized boolean isAnyOpen() {
    OPEN.values().removeIf(blob -> blob.refersTo(null));
    return !OPEN.isEmpty();
  }

  /** Empty for a large one. */
  byte[] bytes() {
    return bytes;
  }

  /** Null for a small one. */
  String digest() {
    return digest;
  }

  /** Where any process of this user can open a large one, in the JVM that opened it. */
  String path() {
    return path;
  }

  private static synchronized Blob find(String digest) {
    WeakReference<Blob> known = OPEN.get(digest);
    return known == null ? null : known.get();
  }

  private static String ownPathOf(Path file) throws IOException {
    try (Stream<Path> own = Files.list(Path.of("/proc/" + ProcessHandle.current().pid() + "/fd"))) {
      return own.filter(descriptor -> isSame(descriptor, file))
          .findFirst()
          .orElseThrow()
          .toString();
    }
  }

  private static boolean isSame(Path descriptor, Path file) {
    try {
      return Files.isSameFile(descriptor, file);
    } catch (IOException closedMeanwhile) {
      return false;
    }
  }

  /** Flink copies functions by serializing them, and a copy must keep the file open too. */
  private Object readResolve() {
    Blob open = digest == null ? null : find(digest);
    return open == null ? this : open;
  }
}
