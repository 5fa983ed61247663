package org.flinkgpu.arrow;

import org.apache.flink.table.types.logical.IntType;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.MapType;
import org.apache.flink.table.types.logical.MultisetType;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;

/** How Flink's types lie in Arrow. The Python side of this table is {@code runtime/types.py}. */
final class Layouts {
  static final int NANOS_PER_MILLI = 1_000_000;

  private Layouts() {}

  /** The size of a type whose values Flink and Arrow store alike, else 0. */
  static int primitiveWidth(LogicalType type) {
    return switch (type.getTypeRoot()) {
      case TINYINT -> 1;
      case SMALLINT -> 2;
      case INTEGER, FLOAT, DATE, TIME_WITHOUT_TIME_ZONE -> 4;
      case BIGINT, DOUBLE, INTERVAL_DAY_TIME -> 8;
      default -> 0;
    };
  }

  /** Timestamps use the coarsest of milli-, micro- and nanoseconds that holds their precision. */
  static int ticksPerMilli(LogicalType timestamp) {
    int precision = LogicalTypeChecks.getPrecision(timestamp);
    return precision <= 3 ? 1 : precision <= 6 ? 1_000 : NANOS_PER_MILLI;
  }

  /** A multiset is a map from its elements to their counts. */
  static MapType asMap(LogicalType type) {
    return type instanceof MultisetType multiset
        ? new MapType(multiset.getElementType(), new IntType(false))
        : (MapType) type;
  }
}
