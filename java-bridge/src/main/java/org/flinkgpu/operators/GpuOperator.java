package org.flinkgpu.operators;

/** An operator that runs sessions, as the job graph shows it. */
public interface GpuOperator {
  /** Such as {@code GPU[scale, score]}. */
  String label();

  /** The {@code uid} that the user gave one of its calls, or null. */
  String uid();

  /** Whether Flink's planner placed it, and could push filters and projections past it. */
  boolean isPlanned();
}
