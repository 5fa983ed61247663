package org.flinkgpu.session;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.EOFException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Random;
import java.util.concurrent.FutureTask;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

@Timeout(60)
class ChannelTest {
  @TempDir Path folder;

  private static byte[] frame(byte[] payload) {
    byte[] header = "{\"type\": \"batch\", \"slot\": 1}".getBytes(StandardCharsets.UTF_8);
    ByteBuffer bytes = ByteBuffer.allocate(8 + header.length + payload.length);
    bytes.order(ByteOrder.LITTLE_ENDIAN).putInt(header.length).putInt(payload.length);
    return bytes.put(header).put(payload).array();
  }

  private Channel.Frame receive(byte[] bytes) throws Exception {
    Path path = folder.resolve("sock");
    try (ServerSocketChannel server = ServerSocketChannel.open(StandardProtocolFamily.UNIX)) {
      server.bind(UnixDomainSocketAddress.of(path));
      try (Channel channel = new Channel(path)) {
        SocketChannel peer = server.accept();
        FutureTask<Integer> writing =
            new FutureTask<>(
                () -> {
                  try (peer) {
                    return peer.write(ByteBuffer.wrap(bytes));
                  }
                });
        new Thread(writing).start();
        return channel.receive(Channel.FOREVER);
      }
    } finally {
      Files.delete(path);
    }
  }

  @Test
  void aLargePayloadArrivesWhole() throws Exception {
    byte[] payload = new byte[5_000_003];
    new Random(0).nextBytes(payload);
    Channel.Frame frame = receive(frame(payload));
    assertEquals("batch", frame.type());
    assertArrayEquals(payload, frame.payload());
  }

  @Test
  void aDamagedFrameIsAnErrorAndNeverAllocatesWhatItClaims() throws Exception {
    Random random = new Random(0);
    int refused = 0;
    for (int round = 0; round < 500; round++) {
      byte[] bytes = frame(new byte[4]);
      bytes[random.nextInt(bytes.length)] = (byte) random.nextInt();
      try {
        assertTrue(receive(bytes).payload().length <= 4);
      } catch (GpuException | EOFException expected) {
        refused++;
      }
    }
    assertTrue(refused > 100);
  }
}
