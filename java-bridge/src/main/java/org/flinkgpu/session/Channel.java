package org.flinkgpu.session;

import java.io.EOFException;
import java.io.IOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.util.IOUtils;

/**
 * Frames over a Unix socket: two little-endian sizes, a JSON header and a payload. Every wait is
 * interruptible. The Python side is {@code worker/protocol.py}.
 */
final class Channel implements AutoCloseable {
  static final long FOREVER = Long.MAX_VALUE;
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
    byte[] header = readBytes(sizes.getInt(0));
    byte[] payload = readBytes(sizes.getInt(4));
    sizes.clear();
    return new Frame(Json.parse(new String(header, StandardCharsets.UTF_8)), payload);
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

  private byte[] readBytes(int size) throws IOException, InterruptedException {
    byte[] bytes = new byte[size];
    for (int start = 0; start < size; start += TRANSFER_BYTES) {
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
