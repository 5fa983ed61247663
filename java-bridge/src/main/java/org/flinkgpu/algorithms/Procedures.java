package org.flinkgpu.algorithms;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.function.Function;
import java.util.stream.Stream;
import org.apache.flink.client.deployment.application.executors.EmbeddedExecutor;
import org.apache.flink.client.program.StreamContextEnvironment;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.streaming.api.environment.LocalStreamEnvironment;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.annotation.DataTypeHint;
import org.apache.flink.table.procedure.ProcedureContext;
import org.apache.flink.table.procedures.Procedure;
import org.apache.flink.types.Row;
import org.flinkgpu.GpuException;
import org.flinkgpu.jobs.Jobs;
import org.flinkgpu.routing.Routing;
import org.flinkgpu.session.Targets;

/**
 * What {@code CALL gpu.sys.<name>} runs. Settings are text, since Flink drops a named argument that
 * is misspelt without a word.
 */
public final class Procedures {
  private static final String HELP = "help";

  private Procedures() {}

  public static List<String> names() {
    return Stream.concat(Algorithm.ALL.stream().map(Algorithm::name), Stream.of(HELP))
        .sorted()
        .toList();
  }

  public static Optional<Procedure> named(String name, Function<ProcedureContext, Jobs> jobs) {
    return name.equalsIgnoreCase(HELP)
        ? Optional.of(new Help())
        : Algorithm.named(name).map(algorithm -> new Run(algorithm, jobs));
  }

  /** For a catalog that a statement has made, and that knows no table environment. */
  public static Jobs jobsOf(ProcedureContext context, ReadableConfig ofCatalog) {
    StreamExecutionEnvironment env = context.getExecutionEnvironment();
    Configuration given = new Configuration((Configuration) env.getConfiguration());
    if (env instanceof LocalStreamEnvironment) { // It has replaced the user's target by its own.
      ofCatalog
          .getOptional(DeploymentOptions.TARGET)
          .ifPresent(target -> given.set(DeploymentOptions.TARGET, target));
    }
    Configuration settings = Routing.withRealTarget(given);
    if (EmbeddedExecutor.NAME.equals(settings.get(DeploymentOptions.TARGET))
        && !(env instanceof StreamContextEnvironment)) {
      throw GpuException.setup(
          "Flink lets no procedure submit a job from a script that the SQL gateway has deployed as an application. Run the script on a session cluster, or its statements from a Java or Python application.");
    }
    // Flink adds a session's jars only to the jobs that it plans itself.
    String jar = Procedures.class.getProtectionDomain().getCodeSource().getLocation().toString();
    List<String> jars = new ArrayList<>(settings.get(PipelineOptions.JARS, List.of()));
    if (!Targets.isEmbedded(settings) && jar.endsWith(".jar") && !jars.contains(jar)) {
      jars.add(jar);
      settings.set(PipelineOptions.JARS, jars);
    }
    return new Jobs(env, true, settings, Procedures.class.getClassLoader());
  }

  /** An algorithm. */
  public record Run(Algorithm algorithm, Function<ProcedureContext, Jobs> jobs)
      implements Procedure {

    public @DataTypeHint("ROW<figure STRING, place INT, amount DOUBLE>") Row[] call(
        ProcedureContext context, String input, String output, String... settings)
        throws InterruptedException {
      AlgorithmCall call = new AlgorithmCall(algorithm, jobs.apply(context));
      Stream.of(settings).forEach(call::parse);
      JsonNode figures =
          call.run(input, output, name -> AlgorithmCall.named((String) name)).get("figures");
      List<Row> rows = new ArrayList<>();
      figures
          .fieldNames()
          .forEachRemaining(
              name -> {
                JsonNode value = figures.get(name);
                if (!value.isArray()) {
                  rows.add(Row.of(name, null, amount(value)));
                }
                for (int place = 0; place < value.size(); place++) {
                  rows.add(Row.of(name, place, amount(value.get(place))));
                }
              });
      return rows.toArray(Row[]::new);
    }

    private static Double amount(JsonNode value) {
      return value.isNull() ? null : value.asDouble();
    }
  }

  /** The algorithms, or the settings of one. */
  public record Help() implements Procedure {
    public @DataTypeHint("ROW<name STRING, help STRING>") Row[] call(ProcedureContext context) {
      return Algorithm.ALL.stream()
          .map(each -> Row.of(each.name(), each.help()))
          .toArray(Row[]::new);
    }

    public @DataTypeHint("ROW<setting STRING, takes STRING, unset STRING, help STRING>") Row[] call(
        ProcedureContext context, String name) {
      return Algorithm.named(name)
          .orElseThrow(
              () ->
                  GpuException.usage(
                      "There is no algorithm '" + name + "'. CALL gpu.sys.help() lists them."))
          .settings()
          .stream()
          .map(
              each ->
                  Row.of(
                      each.name(),
                      each.kind().description,
                      each.isRequired() ? "required" : each.unset(),
                      each.help()))
          .toArray(Row[]::new);
    }
  }
}
