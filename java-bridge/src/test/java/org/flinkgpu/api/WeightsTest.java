package org.flinkgpu.api;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import org.flinkgpu.GpuException;
import org.junit.jupiter.api.Test;

class WeightsTest {
  @Test
  void rowsFollowTheHeaderInOrder() {
    byte[] npy = Weights.of(new float[][] {{1}, {2}}).npy();
    String text = new String(npy, StandardCharsets.ISO_8859_1);
    assertTrue(text.contains("'descr': '<f4', 'fortran_order': False, 'shape': (2, 1)"), text);
    assertEquals("0000803f00000040", HexFormat.of().formatHex(npy, 10 + npy[8], npy.length));
  }

  @Test
  void raggedAndEmptyWeightsAreRefused() {
    GpuException ragged =
        assertThrows(GpuException.class, () -> Weights.of(new double[][] {{1, 2}, {3}}));
    assertTrue(ragged.getMessage().contains("Row 1 of the weights has 1 values"));
    assertThrows(GpuException.class, () -> Weights.of(new float[0][]));
  }
}
