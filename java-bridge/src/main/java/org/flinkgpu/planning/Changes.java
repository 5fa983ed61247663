package org.flinkgpu.planning;

import java.util.ArrayList;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;
import java.util.Set;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.catalog.ResolvedSchema;
import org.apache.flink.table.catalog.UniqueConstraint;
import org.apache.flink.table.delegation.Planner;
import org.flinkgpu.FlinkInternals;

/**
 * How a table's rows change, as the planner works it out.
 *
 * @param keys sets of columns, each of which identifies the row that an update replaces
 */
record Changes(boolean isUpdating, List<List<String>> keys) {
  static final Changes NONE = new Changes(false, List.of());

  static Changes of(Table table, Planner planner) {
    Object builder = FlinkInternals.REL_BUILDER.of(planner);
    FlinkInternals.REL_QUERY.of(builder, table.getQueryOperation());
    Object plan = FlinkInternals.OPTIMIZE.of(planner, FlinkInternals.REL_BUILD.<Object>of(builder));
    if (FlinkInternals.IS_INSERT_ONLY.<Boolean>beside(planner, plan)) {
      return NONE;
    }
    Set<Iterable<Integer>> found =
        FlinkInternals.UPSERT_KEYS.of(FlinkInternals.NEW_METADATA.beside(planner), plan);
    List<String> names = table.getResolvedSchema().getColumnNames();
    List<List<String>> keys = new ArrayList<>();
    for (Iterable<Integer> positions : found == null ? Set.<Iterable<Integer>>of() : found) {
      List<String> key = new ArrayList<>();
      positions.forEach(position -> key.add(names.get(position)));
      keys.add(key);
    }
    return new Changes(true, keys);
  }

  /**
   * The schema with a key that no output replaces. Without one, Flink would match each retraction
   * by all of its values, and a function's floats may differ between two batches.
   */
  ResolvedSchema keyed(ResolvedSchema schema, Set<String> outputs) {
    // Made directly, since a group's key may be NULL, which a declared key may not.
    return keys.stream()
        .filter(key -> !key.isEmpty() && Collections.disjoint(key, outputs))
        .min(Comparator.<List<String>>comparingInt(List::size).thenComparing(Object::toString))
        .map(key -> UniqueConstraint.primaryKey("key", key))
        .map(key -> new ResolvedSchema(schema.getColumns(), schema.getWatermarkSpecs(), key))
        .orElse(schema);
  }
}
