package org.flinkgpu.routing;

import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.DefaultExecutorServiceLoader;
import org.apache.flink.core.execution.PipelineExecutor;
import org.apache.flink.core.execution.PipelineExecutorFactory;
import org.apache.flink.core.execution.PipelineExecutorServiceLoader;
import org.flinkgpu.embedded.EmbeddedExecutors;

/**
 * The targets {@code gpu-remote}, {@code gpu-local} and so on: Flink's own, after the rewriting.
 */
public final class RoutedTarget implements PipelineExecutorFactory {
  private final PipelineExecutorServiceLoader executors;

  public RoutedTarget() {
    this(new DefaultExecutorServiceLoader());
  }

  RoutedTarget(PipelineExecutorServiceLoader executors) {
    this.executors = executors;
  }

  @Override
  public String getName() {
    return Routing.PREFIX + "remote";
  }

  @Override
  public boolean isCompatibleWith(Configuration settings) {
    return Routing.isNamedIn(settings);
  }

  @Override
  public PipelineExecutor getExecutor(Configuration unused) {
    return (pipeline, settings, loader) -> {
      Configuration real = Routing.withRealTarget(settings);
      return Routing.submit(
          Routing.executor(executors, EmbeddedExecutors.create(), real),
          pipeline,
          real,
          loader,
          graph -> {},
          null);
    };
  }
}
