package org.flinkgpu.session;

import java.io.EOFException;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Arrays;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.util.IOUtils;
import org.flinkgpu.GpuException;

/**
 * Frames over a Unix socket: two little-endian sizes, a JSON header and a payload. Every wait is
 * interruptible. The Python side is {@code worker/protocol.py}.
 */
final class Channel implements AutoCloseable {
  static final long FOREVER = Long.MAX_VALUE;
  private static final int MAX_HEADER_BYTES = 64 << 20;
  private static final byte[] NO_PAYLOAD = new byte[0];

  /** Bounds the direct buffer that the JDK allocates, and keeps, for each transfer. */
  private static final int TRANSFER_BYTES = 1 << 18;

  record Frame(JsonNode header, byte[] payload) {
    String type() {
      return header.path("type").asText();
    }
  }

  private final SocketChannel socket;
  private final Selector selector;
  private final SelectionKey key;
  private final ByteBuffer sizes = ByteBuffer.allocate(8).order(ByteOrder.LITTLE_ENDIAN);

  Channel(Path path) throws IOException {
    socket = SocketChannel.open(StandardProtocolFamily.UNIX);
    try {
      socket.connect(UnixDomainSocketAddress.of(path));
      socket.configureBlocking(false);
      selector = Selector.open();
      key = socket.register(selector, 0);
    } catch (IOException failure) {
      socket.close();
      throw failure;
    }
  }

  void send(JsonNode header) throws IOException, InterruptedException {
    send(header, NO_PAYLOAD);
  }

  void send(JsonNode header, byte[] payload) throws IOException, InterruptedException {
    byte[] text = header.toString().getBytes(StandardCharsets.UTF_8);
    ByteBuffer head = ByteBuffer.allocate(8 + text.length).order(ByteOrder.LITTLE_ENDIAN);
    write(head.putInt(text.length).putInt(payload.length).put(text).array());
    write(payload);
  }

  /** The next frame, or null where none began within the time. */
  Frame receive(long timeoutMillis) throws IOException, InterruptedException {
    if (!read(sizes) && !(await(SelectionKey.OP_READ, timeoutMillis) && read(sizes))) {
      return null;
    }
    fill(sizes);
    int headerBytes = sizes.getInt(0);
    int payloadBytes = sizes.getInt(4);
    sizes.clear();
    if (headerBytes <= 0 || headerBytes > MAX_HEADER_BYTES || payloadBytes < 0) {
      throw nonsense("impossible sizes");
    }
    try {
      JsonNode header = Json.parse(new String(readBytes(headerBytes), StandardCharsets.UTF_8));
      return new Frame(header, readBytes(payloadBytes));
    } catch (UncheckedIOException unreadable) {
      throw nonsense("no readable header");
    }
  }

  @Override
  public void close() {
    IOUtils.closeAllQuietly(selector, socket);
  }

  private void write(byte[] bytes) throws IOException, InterruptedException {
    for (int start = 0; start < bytes.length; start += TRANSFER_BYTES) {
      ByteBuffer part = part(bytes, start);
      while (part.hasRemaining()) {
        if (socket.write(part) == 0) {
          await(SelectionKey.OP_WRITE, FOREVER);
        }
      }
    }
  }

  private static GpuException nonsense(String fault) {
    return GpuException.worker(
        "A frame has " + fault + ": the peer does not speak flink-gpu's protocol.");
  }

  /** Memory grows with what arrives, not with what a frame claims. */
  private byte[] readBytes(int size) throws IOException, InterruptedException {
    byte[] bytes = new byte[Math.min(size, TRANSFER_BYTES)];
    for (int start = 0; start < size; start += Math.min(TRANSFER_BYTES, size - start)) {
      if (start == bytes.length) {
        bytes = Arrays.copyOf(bytes, (int) Math.min(size, 4L * start));
      }
      fill(part(bytes, start));
    }
    return bytes;
  }

  private static ByteBuffer part(byte[] bytes, int start) {
    return ByteBuffer.wrap(bytes, start, Math.min(TRANSFER_BYTES, bytes.length - start));
  }

  private void fill(ByteBuffer buffer) throws IOException, InterruptedException {
    while (buffer.hasRemaining()) {
      if (!read(buffer)) {
        await(SelectionKey.OP_READ, FOREVER);
      }
    }
  }

  private boolean read(ByteBuffer buffer) throws IOException {
    int count = socket.read(buffer);
    if (count < 0) {
      throw new EOFException();
    }
    return count > 0;
  }

  private boolean await(int operation, long timeoutMillis)
      throws IOException, InterruptedException {
    if (timeoutMillis <= 0) {
      return false;
    }
    key.interestOps(operation);
    int ready = selector.select(selected -> {}, timeoutMillis == FOREVER ? 0 : timeoutMillis);
    if (Thread.interrupted()) {
      throw new InterruptedException();
    }
    return ready > 0;
  }
}
