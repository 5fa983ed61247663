package org.flinkgpu.sql.calls;

import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.table.catalog.ResolvedCatalogModel;
import org.apache.flink.table.catalog.ResolvedSchema;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.VarCharType;
import org.flinkgpu.GpuException;
import org.flinkgpu.session.Json;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.models.Following;
import org.flinkgpu.sql.models.ModelFile;

/** The options of a model or function that SQL declares. docs/sql.md lists them. */
public record Declaration(String name, ReadableConfig options, RowType inputs, RowType outputs) {
  public static final ConfigOption<String> FUNCTION = text("function");

  private static final ConfigOption<String> LIBRARY = text("library");
  private static final ConfigOption<String> CONSTANTS = text("constants");
  private static final ConfigOption<String> DEVICE = text("device");
  private static final ConfigOption<String> ON_ERROR = text("on-error");
  private static final ConfigOption<String> ERROR_COLUMN = text("error-column");
  private static final ConfigOption<String> UID = text("uid");
  private static final ConfigOption<Boolean> ISOLATED = flag("isolated");
  private static final ConfigOption<Boolean> KEEP = flag("keep");

  private static final ConfigOption<Duration> REFRESH =
      ConfigOptions.key("refresh").durationType().noDefaultValue();
  private static final ConfigOption<String> VERSION_COLUMN = text("version-column");
  private static final ConfigOption<Integer> K = ConfigOptions.key("k").intType().noDefaultValue();
  private static final ConfigOption<String> KNOWN = text("known");
  private static final List<ConfigOption<?>> TRAINED_OPTIONS =
      List.of(REFRESH, VERSION_COLUMN, K, KNOWN);

  public static final List<ConfigOption<?>> FUNCTION_OPTIONS =
      List.of(LIBRARY, CONSTANTS, KEEP, DEVICE, ISOLATED, CallOptions.BATCH_SIZE, ON_ERROR, UID);

  public static final List<ConfigOption<?>> MODEL_OPTIONS =
      Stream.of(kinds(), FUNCTION_OPTIONS, List.of(ERROR_COLUMN), TRAINED_OPTIONS)
          .<ConfigOption<?>>flatMap(List::stream)
          .toList();

  public static Declaration of(String name, ReadableConfig options, ResolvedCatalogModel model) {
    RowType inputs = columns(model.getResolvedInputSchema());
    RowType outputs = columns(model.getResolvedOutputSchema());
    if (inputs.getFieldCount() == 0 || outputs.getFieldCount() == 0) {
      throw GpuException.usage(name + " needs both INPUT (...) and OUTPUT (...) columns.");
    }
    return new Declaration(name, options, inputs, outputs);
  }

  public static void requireKnown(
      String subject,
      ReadableConfig options,
      List<ConfigOption<?>> known,
      ConfigOption<?>... more) {
    List<String> keys =
        Stream.concat(known.stream(), Stream.of(more)).map(ConfigOption::key).sorted().toList();
    for (String key : options.toMap().keySet()) {
      if (!keys.contains(key)) {
        throw GpuException.usage(
            String.format("%s has no option '%s'. Its options are %s.", subject, key, keys));
      }
    }
  }

  /** Reads the files and settings anew for each job, since a Table may be executed many times. */
  public SessionSpec session(ReadableConfig settings) {
    SessionSpec spec = Plans.call(inputs, stage(settings), placement(), settings);
    return Plans.edited(
        spec,
        plan -> {
          plan.put("uid", options.get(UID));
          if (options.get(KNOWN) != null) {
            ObjectNode tables = ((ObjectNode) plan.get("stages").get(0)).putObject("tables");
            tables.putObject("known").put("name", options.get(KNOWN)).putArray("declared");
          }
        });
  }

  /** Throws where the options do not fit together. */
  public void check(ReadableConfig settings) {
    stage(settings);
    placement();
  }

  private Placement placement() {
    return new Placement(options.get(DEVICE), options.get(ISOLATED), null);
  }

  private Stage stage(ReadableConfig settings) {
    Batching batching = batching();
    List<String> returned = new ArrayList<>(outputs.getFieldNames());
    String errors = batching.errorColumn();
    if (errors != null) {
      boolean isBesideOthers = returned.remove(errors) && !returned.isEmpty();
      if (!isBesideOthers
          || !outputs.getTypeAt(outputs.getFieldIndex(errors)).equals(VarCharType.STRING_TYPE)) {
        throw GpuException.usage(
            String.format(
                "%s has the error column '%s'. Add it to the other OUTPUT columns, as a STRING.",
                name, errors));
      }
    }
    Stage stage = plainStage(Plans.select(outputs, returned), settings).with(batching, outputs);
    stage.requireNullableOutputs();
    return stage;
  }

  private Batching batching() {
    String onError = options.getOptional(ON_ERROR).orElse("raise");
    if (!List.of("raise", "null").contains(onError)) {
      throw GpuException.usage(
          name + " has 'on-error' = '" + onError + "'. Use 'raise' or 'null'.");
    }
    return new Batching(
        options.get(CallOptions.BATCH_SIZE), onError.equals("null"), options.get(ERROR_COLUMN));
  }

  private Stage plainStage(RowType returned, ReadableConfig settings) {
    List<ConfigOption<String>> given =
        kinds().stream().filter(kind -> options.get(kind) != null).toList();
    if (given.size() != 1) {
      throw GpuException.usage(
          String.format(
              "%s needs exactly one of the options %s.",
              name,
              kinds().stream()
                  .map(kind -> "'" + kind.key() + "'")
                  .collect(Collectors.joining(", "))));
    }
    ConfigOption<String> kind = given.get(0);
    boolean isTrained = kind.key().equals(ModelFile.TRAINED.option());
    if (!isTrained) {
      refuse(TRAINED_OPTIONS, ModelFile.TRAINED.option());
    }
    if (kind == FUNCTION) {
      return Stage.python(
          options.get(FUNCTION),
          options.getOptional(LIBRARY).orElse("array"),
          inputs.getFieldNames(),
          returned,
          constants(),
          options.get(KEEP));
    }
    refuse(List.of(LIBRARY, CONSTANTS, KEEP), FUNCTION.key());
    Stage stage =
        ModelFile.named(kind.key()).stage(name, options.get(kind), inputs, returned, settings);
    new Following(options.get(REFRESH), options.get(VERSION_COLUMN)).addTo(stage);
    options.getOptional(K).ifPresent(k -> ((ObjectNode) stage.constants()).put("k", k));
    return stage;
  }

  private void refuse(List<ConfigOption<?>> refused, String owner) {
    for (ConfigOption<?> option : refused) {
      if (options.getOptional(option).isPresent()) {
        throw GpuException.usage(
            String.format(
                "%s has the option '%s', which only goes with '%s'. Remove it.",
                name, option.key(), owner));
      }
    }
  }

  private JsonNode constants() {
    String problem = "";
    try {
      JsonNode constants = Json.parse(options.getOptional(CONSTANTS).orElse("{}"));
      if (constants.isObject()) {
        return constants;
      }
    } catch (UncheckedIOException invalid) {
      problem = "\n" + invalid.getCause().getMessage();
    }
    throw GpuException.usage(
        name + " has 'constants' that are not a JSON object, such as '{\"scale\": 2}'." + problem);
  }

  private static List<ConfigOption<String>> kinds() {
    return Stream.concat(
            Stream.of(FUNCTION), Stream.of(ModelFile.values()).map(file -> text(file.option())))
        .toList();
  }

  private static RowType columns(ResolvedSchema schema) {
    return (RowType) schema.toPhysicalRowDataType().getLogicalType();
  }

  private static ConfigOption<String> text(String key) {
    return ConfigOptions.key(key).stringType().noDefaultValue();
  }

  private static ConfigOption<Boolean> flag(String key) {
    return ConfigOptions.key(key).booleanType().defaultValue(false);
  }
}
