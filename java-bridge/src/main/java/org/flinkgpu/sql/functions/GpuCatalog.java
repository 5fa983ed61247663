package org.flinkgpu.sql.functions;

import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Function;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.table.catalog.CatalogFunction;
import org.apache.flink.table.catalog.CatalogFunctionImpl;
import org.apache.flink.table.catalog.FunctionLanguage;
import org.apache.flink.table.catalog.ObjectPath;
import org.apache.flink.table.catalog.ResolvedCatalogModel;
import org.apache.flink.table.catalog.exceptions.DatabaseNotExistException;
import org.apache.flink.table.catalog.exceptions.FunctionAlreadyExistException;
import org.apache.flink.table.catalog.exceptions.FunctionNotExistException;
import org.apache.flink.table.catalog.exceptions.ModelNotExistException;
import org.apache.flink.table.catalog.exceptions.ProcedureNotExistException;
import org.apache.flink.table.factories.FactoryUtil;
import org.apache.flink.table.factories.FunctionDefinitionFactory;
import org.apache.flink.table.procedure.ProcedureContext;
import org.apache.flink.table.procedures.Procedure;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.LogicalTypeRoot;
import org.apache.flink.table.types.logical.utils.LogicalTypeChecks;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.flinkgpu.GpuException;
import org.flinkgpu.algorithms.Procedures;
import org.flinkgpu.jobs.Jobs;
import org.flinkgpu.session.SessionSpec;
import org.flinkgpu.sql.calls.Declaration;
import org.flinkgpu.sql.calls.Plans;

/**
 * A catalog whose functions are Python functions, as {@code package.module:name}. Each of its
 * models can be called as a function too. Both live in memory. Its procedures are the algorithms.
 */
public final class GpuCatalog extends TableCatalog {
  public static final String NAME = "gpu";

  private static final ConfigOption<String> RETURNS =
      ConfigOptions.key("returns").stringType().noDefaultValue();
  private static final ConfigOption<Boolean> DETERMINISTIC =
      ConfigOptions.key("deterministic").booleanType().defaultValue(true);

  private final ReadableConfig settings;
  private final Function<ProcedureContext, Jobs> jobs;

  public GpuCatalog(String name, ReadableConfig settings, Function<ProcedureContext, Jobs> jobs) {
    super(name, settings);
    this.settings = settings;
    this.jobs = jobs;
  }

  @Override
  public List<String> listProcedures(String database) throws DatabaseNotExistException {
    getDatabase(database);
    return database.equals(getDefaultDatabase()) ? Procedures.names() : List.of();
  }

  @Override
  public Procedure getProcedure(ObjectPath path) throws ProcedureNotExistException {
    return Procedures.named(path.getObjectName(), jobs)
        .filter(procedure -> path.getDatabaseName().equals(getDefaultDatabase()))
        .orElseThrow(() -> new ProcedureNotExistException(getName(), path));
  }

  /** A function that is ready to be called. Flink would look for a class or start Python. */
  private static final class Defined extends CatalogFunctionImpl {
    private final GpuScalarFunction definition;

    Defined(String function, Map<String, String> options, GpuScalarFunction definition) {
      super(function, FunctionLanguage.JAVA, List.of(), options);
      this.definition = definition;
    }

    @Override
    public CatalogFunction copy() {
      return this;
    }
  }

  @Override
  public void createFunction(ObjectPath path, CatalogFunction function, boolean ignoreIfExists)
      throws FunctionAlreadyExistException, DatabaseNotExistException {
    super.createFunction(path, define(path, function), ignoreIfExists);
  }

  @Override
  public void alterFunction(ObjectPath path, CatalogFunction function, boolean ignoreIfNotExists)
      throws FunctionNotExistException {
    super.alterFunction(path, define(path, function), ignoreIfNotExists);
  }

  @Override
  public CatalogFunction getFunction(ObjectPath path) throws FunctionNotExistException {
    try {
      return super.getFunction(path);
    } catch (FunctionNotExistException noFunction) {
      try {
        return callable(path, (ResolvedCatalogModel) getModel(path));
      } catch (ModelNotExistException neither) {
        throw noFunction;
      }
    }
  }

  @Override
  public Optional<FunctionDefinitionFactory> getFunctionDefinitionFactory() {
    return Optional.of((name, function, context) -> ((Defined) function).definition);
  }

  private Defined define(ObjectPath path, CatalogFunction function) {
    String name = "Function " + path.getObjectName();
    Configuration options = Configuration.fromMap(function.getOptions());
    Declaration.requireKnown(name, options, Declaration.FUNCTION_OPTIONS, RETURNS, DETERMINISTIC);
    if (!options.contains(RETURNS)) {
      throw GpuException.usage(
          name + " needs the type of its result, as in WITH ('returns' = 'ARRAY<FLOAT>').");
    }
    LogicalType returned =
        LogicalTypeParser.parse(options.get(RETURNS), getClass().getClassLoader());
    if (LogicalTypeChecks.hasNested(returned, type -> type.is(LogicalTypeRoot.UNRESOLVED))) {
      throw GpuException.usage(
          String.format("%s returns '%s', which is not a SQL type.", name, options.get(RETURNS)));
    }
    options.set(Declaration.FUNCTION, function.getClassName());
    Declaration declaration =
        new Declaration(name, options, Plans.NO_COLUMNS, Plans.row(List.of("result"), returned));
    return new Defined(
        function.getClassName(),
        function.getOptions(),
        new GpuScalarFunction(declaration.session(settings), options.get(DETERMINISTIC)));
  }

  private Defined callable(ObjectPath path, ResolvedCatalogModel model) {
    Configuration options = Configuration.fromMap(model.getOptions());
    String name = "Model " + path.getObjectName();
    if (!NAME.equals(options.get(FactoryUtil.PROVIDER))) {
      throw GpuException.usage(name + " has another provider than 'gpu'. Call it with ML_PREDICT.");
    }
    Declaration.requireKnown(name, options, Declaration.MODEL_OPTIONS, FactoryUtil.PROVIDER);
    SessionSpec session = Declaration.of(name, options, model).session(settings);
    return new Defined(name, model.getOptions(), new GpuScalarFunction(session, true));
  }
}
