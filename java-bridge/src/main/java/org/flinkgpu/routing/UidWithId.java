package org.flinkgpu.routing;

import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import org.apache.flink.runtime.jobgraph.OperatorID;

/**
 * Finds a uid that Flink hashes to a given operator id.
 *
 * <p>Flink's own way to name an id, {@code setUidHash}, does not restore a coordinator's state, so
 * a source would lose its splits. The hash is 128-bit MurmurHash3, whose steps can all be undone:
 * any first 16 bytes have exactly one ending, and some of those endings are printable.
 */
final class UidWithId {
  static final String PREFIX = "gpu-job:";

  private static final long C1 = 0x87c37b91114253d5L;
  private static final long C2 = 0x4cf5ad432745937fL;
  private static final long N1 = 0x52dce729;
  private static final long N2 = 0x38495ab5;
  private static final long UNDO_C1 = inverse(C1);
  private static final long UNDO_C2 = inverse(C2);
  private static final long UNDO_5 = inverse(5);
  private static final int LENGTH = 32;
  private static final long EACH_BYTE = 0x0101010101010101L;

  private UidWithId() {}

  static String of(OperatorID id) {
    ByteBuffer hash = ByteBuffer.wrap(id.getBytes()).order(ByteOrder.LITTLE_ENDIAN);
    long end2 = hash.getLong(8) - hash.getLong(0);
    long end1 = unmix(hash.getLong(0) - end2);
    end2 = unmix(end2) - end1;
    end1 = (end1 - end2) ^ LENGTH;
    end2 ^= LENGTH;

    ByteBuffer uid = ByteBuffer.allocate(LENGTH).order(ByteOrder.LITTLE_ENDIAN);
    uid.put(PREFIX.getBytes(StandardCharsets.US_ASCII));
    long half1 = Long.rotateLeft(Long.rotateLeft(uid.getLong(0) * C1, 31) * C2, 27) * 5 + N1;
    long wanted2 = Long.rotateRight((end2 - N2) * UNDO_5 - end1, 31);
    for (long attempt = 0; ; attempt++) {
      long letters = lettersOf(attempt);
      long half2 = (Long.rotateLeft(Long.rotateLeft(letters * C2, 33) * C1, 31) + half1) * 5 + N2;
      long wanted1 = Long.rotateRight((end1 - N1) * UNDO_5 - half2, 27);
      long third = Long.rotateRight((wanted1 ^ half1) * UNDO_C2, 31) * UNDO_C1;
      long fourth = Long.rotateRight((wanted2 ^ half2) * UNDO_C1, 33) * UNDO_C2;
      if (isPrintable(third) && isPrintable(fourth)) {
        uid.putLong(letters).putLong(third).putLong(fourth);
        return new String(uid.array(), StandardCharsets.US_ASCII);
      }
    }
  }

  /** Eight letters from a to p, one for each four bits. */
  private static long lettersOf(long number) {
    long spread = (number | number << 16) & 0x0000ffff0000ffffL;
    spread = (spread | spread << 8) & 0x00ff00ff00ff00ffL;
    return ((spread | spread << 4) & 15 * EACH_BYTE) + 'a' * EACH_BYTE;
  }

  private static boolean isPrintable(long bytes) {
    long highBits = 0x80 * EACH_BYTE;
    return ((bytes | bytes + EACH_BYTE | bytes - '!' * EACH_BYTE) & highBits) == 0;
  }

  private static long unmix(long value) {
    value = (value ^ value >>> 33) * inverse(0xc4ceb9fe1a85ec53L);
    value = (value ^ value >>> 33) * inverse(0xff51afd7ed558ccdL);
    return value ^ value >>> 33;
  }

  private static long inverse(long odd) {
    return BigInteger.valueOf(odd).modInverse(BigInteger.ONE.shiftLeft(64)).longValue();
  }
}
