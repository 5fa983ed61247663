package org.flinkgpu.sql.models;

import java.util.ServiceConfigurationError;
import java.util.ServiceLoader;
import java.util.Set;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.table.factories.Factory;
import org.apache.flink.table.factories.FactoryUtil;
import org.apache.flink.table.factories.ModelProviderFactory;
import org.apache.flink.table.functions.AsyncPredictFunction;
import org.apache.flink.table.ml.AsyncPredictRuntimeProvider;
import org.apache.flink.table.ml.ModelProvider;
import org.flinkgpu.Flink22;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.CallOptions;
import org.flinkgpu.sql.calls.Declaration;
import org.flinkgpu.sql.calls.InFlight;

/** Serves {@code CREATE MODEL ... WITH ('provider' = 'gpu')}. docs/sql.md lists the options. */
public final class GpuModelFactory implements ModelProviderFactory {
  @Override
  public String factoryIdentifier() {
    return "gpu";
  }

  @Override
  public Set<ConfigOption<?>> requiredOptions() {
    return Set.of();
  }

  @Override
  public Set<ConfigOption<?>> optionalOptions() {
    return Set.copyOf(Declaration.MODEL_OPTIONS);
  }

  @Override
  public ModelProvider createModelProvider(ModelProviderFactory.Context context) {
    var helper = FactoryUtil.createModelProviderFactoryHelper(this, context);
    helper.validate();
    String name = "Model " + context.getObjectIdentifier().getObjectName();
    Declaration model = Declaration.of(name, helper.getOptions(), context.getCatalogModel());
    model.check(context.getConfiguration());
    Flink22.requirePredict(context.getConfiguration());
    // The limit holds for the whole session, and would flood another provider's remote service.
    if (isOnlyProvider(context.getClassLoader())) {
      InFlight.ML_PREDICT.raise(context.getConfiguration());
    }
    return new Provider(model, context.getConfiguration());
  }

  static boolean isOnlyProvider(ClassLoader loader) {
    try {
      return ServiceLoader.load(Factory.class, loader).stream()
          .map(ServiceLoader.Provider::type)
          .filter(ModelProviderFactory.class::isAssignableFrom)
          .allMatch(type -> type.getName().equals(GpuModelFactory.class.getName()));
    } catch (ServiceConfigurationError | LinkageError unknown) {
      return false;
    }
  }

  private record Provider(Declaration model, ReadableConfig settings)
      implements AsyncPredictRuntimeProvider {

    @Override
    public AsyncPredictFunction createAsyncPredictFunction(ModelProvider.Context call) {
      CallOptions options = InFlight.ML_PREDICT.options(settings, call.runtimeConfig());
      int inFlight = InFlight.ML_PREDICT.resolve(settings, call.runtimeConfig());
      SessionSpec spec = options.applyTo(model.session(settings));
      return new GpuPredictFunction(spec, model.inputs(), inFlight, null);
    }

    @Override
    public ModelProvider copy() {
      return this;
    }
  }
}
