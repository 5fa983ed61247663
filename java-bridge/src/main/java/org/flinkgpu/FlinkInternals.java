package org.flinkgpu;

import java.lang.reflect.AccessibleObject;
import java.lang.reflect.Constructor;
import java.lang.reflect.Executable;
import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.flink.runtime.util.EnvironmentInformation;

/**
 * All that this jar reaches in Flink by reflection: private fields, the classes of the planner and
 * of flink-python, which other class loaders hold, and methods that differ between Flink 2.2 and
 * 2.3. {@link #missing} names what a Flink lacks.
 */
public enum FlinkInternals {
  PLANNER(Owners.TABLES, "planner"),
  IS_STREAMING(Owners.TABLES, "isStreamingMode"),
  RESOURCES(Owners.TABLES, "resourceManager"),
  MODULES(Owners.TABLES, "moduleManager"),
  FUNCTIONS(Owners.TABLES, "functionCatalog"),
  EXECUTOR(Owners.TABLES, "execEnv"),
  SCHEMA_RESOLVER(Owners.CATALOGS, "schemaResolver"),
  PARSER(Owners.CATALOGS, "parser"),
  TEMPORARY_TABLES(Owners.CATALOGS, "temporaryTables"),
  TEMPORARY_MODELS(Owners.CATALOGS, "temporaryModels"),
  TEMPORARY_FUNCTIONS(Owners.FUNCTION_CATALOG, "tempCatalogFunctions"),
  TEMPORARY_SYSTEM_FUNCTIONS(Owners.FUNCTION_CATALOG, "tempSystemFunctions"),
  MEMORY_TABLES(Owners.MEMORY_CATALOG, "tables"),
  MEMORY_MODELS(Owners.MEMORY_CATALOG, "models"),
  MEMORY_FUNCTIONS(Owners.MEMORY_CATALOG, "functions"),
  EXECUTORS(
      "org.apache.flink.streaming.api.environment.StreamExecutionEnvironment",
      "executorServiceLoader"),

  DISPATCHER(Owners.APPLICATION_EXECUTORS, "dispatcherGateway"),
  RETRIES(Owners.APPLICATION_EXECUTORS, "retryExecutor"),
  SUBMITTED_JOBS(Owners.APPLICATION_EXECUTORS, "applicationJobIds", null),
  CLUSTER_SETTINGS(Owners.PROGRAM, "clusterConfiguration"),
  APPLICATION(Owners.PROGRAM, "applicationId", null),
  JOB_IDS(Owners.PROGRAM, "jobIdManager", null),
  UPLOADED_JAR(Owners.PROGRAM, "userJarInfo", null),
  JAR_KEY(Owners.CLIENT + "JarInfo", "getJarBlobKey()", null),
  JAR_NAME(Owners.CLIENT + "JarInfo", "getJarName()", null),
  ASSIGN_JOB_ID(Owners.CLIENT + "JobIdManager", "updateJobId(StreamGraph)", null),
  RECOVERED_JOBS(Owners.CLIENT + "JobNameBasedJobIdManager", "recoveredJobNameToJobIds", null),
  SET_APPLICATION(Owners.GRAPH, "setApplicationId(ApplicationID)", null),
  SKIP_JAR(Owners.GRAPH, "addUserJarToSkip(String)", null),

  TASK_MANAGERS(Owners.RUNTIME + "minicluster.MiniCluster", "taskManagers"),
  CLUSTER_FOLDER(Owners.RUNTIME + "minicluster.MiniCluster", "workingDirectory"),
  LIBRARIES(Owners.RUNTIME + "taskexecutor.TaskExecutor", "libraryCacheManager"),
  USES_SYSTEM_LOADER(
      Owners.RUNTIME + "execution.librarycache.BlobLibraryCacheManager", "wrapsSystemClassLoader"),
  CLEAN_RESULTS(
      Owners.RUNTIME + "highavailability.nonha.embedded.EmbeddedJobResultStore", "cleanJobResults"),
  JOB_LEADERS(
      Owners.RUNTIME + "highavailability.nonha.embedded.EmbeddedHaServices",
      "jobManagerLeaderServices"),
  APPLICATION_RESULTS(
      Owners.RUNTIME + "highavailability.nonha.AbstractNonHaServices",
      "applicationResultStore",
      null),
  CLEAN_APPLICATIONS(
      Owners.RUNTIME + "highavailability.EmbeddedApplicationResultStore", "cleanResults", null),
  NEW_ARCHIVE(
      Owners.RUNTIME
          + (Flink22.isRunning()
              ? "dispatcher.MemoryExecutionGraphInfoStore"
              : "dispatcher.MemoryArchivedApplicationStore"),
      "new(Duration, int, ScheduledExecutor, Ticker)"),
  COLLECT_SINK(Owners.COLLECT_SINK + "$CollectResultProvider", "this$0"),
  COLLECTED(Owners.COLLECT_SINK, "iterator"),
  FETCHER(Owners.COLLECT + "CollectResultIterator", "fetcher"),
  FETCH_PAUSE(Owners.COLLECT + "CollectResultFetcher", "retryMillis"),

  EXECUTION_ENVIRONMENT(Owners.PLANNER_BASE, "getExecEnv()"),
  PLANNER_CONTEXT(Owners.PLANNER_BASE, "plannerContext()"),
  EXTRA_TRANSFORMATIONS(Owners.PLANNER_BASE, "extraTransformations"),
  CLUSTER("org.apache.flink.table.planner.delegation.PlannerContext", "getCluster()"),
  GET_METADATA("org.apache.calcite.plan.RelOptCluster", "getMetadataProvider()"),
  FORGET_METADATA("org.apache.calcite.plan.RelOptCluster", "invalidateMetadataQuery()"),
  OPTIMIZER("org.apache.calcite.plan.RelOptCluster", "getPlanner()"),
  FORGET_PLANS(Owners.OPTIMIZER, "clear()"),
  FIRST_PLAN(Owners.OPTIMIZER, "originalRoot"),
  LAST_PLAN(Owners.OPTIMIZER, "root"),
  SET_METADATA("org.apache.calcite.plan.RelOptCluster", "setMetadataProvider(RelMetadataProvider)"),

  TO_STREAM(
      "org.apache.flink.table.api.bridge.internal.AbstractStreamTableEnvironmentImpl",
      "toStreamInternal(Table, ProducingResult, ChangelogMode, InsertConflictStrategy)",
      "toStreamInternal(Table, ProducingResult, ChangelogMode)"),
  DEDUPLICATE("org.apache.flink.table.api.InsertConflictStrategy", "deduplicate()", null),
  INSERT_ON_CONFLICT(
      "org.apache.flink.table.api.Table",
      "executeInsert(TableDescriptor, InsertConflictStrategy, boolean)",
      null),
  PREPARE_ARTIFACTS(
      "org.apache.flink.runtime.jobgraph.ExecutionPlanUtils",
      "prepareUserArtifactEntries(Map)",
      "prepareUserArtifactEntries(Map, JobID)"),
  REL_BUILDER(Owners.PLANNER_BASE, "createRelBuilder()"),
  REL_QUERY(
      "org.apache.flink.table.planner.calcite.FlinkRelBuilder", "queryOperation(QueryOperation)"),
  REL_BUILD("org.apache.calcite.tools.RelBuilder", "build()"),
  OPTIMIZE(Owners.PLANNER_BASE, "optimize(RelNode)"),
  IS_INSERT_ONLY(Owners.PLAN + "utils.ChangelogPlanUtils", "isInsertOnly(StreamPhysicalRel)"),
  NEW_METADATA(Owners.PLAN + "metadata.FlinkRelMetadataQuery", "instance()"),
  UPSERT_KEYS(Owners.PLAN + "metadata.FlinkRelMetadataQuery", "getUpsertKeys(RelNode)"),

  FUNCTION_RUNTIME("org.apache.flink.table.functions.FunctionContext", "context"),
  ASYNC_RUNTIME(
      "org.apache.flink.streaming.api.functions.async.RichAsyncFunction"
          + "$RichAsyncFunctionRuntimeContext",
      "runtimeContext"),

  COORDINATOR_CONTEXT(
      "org.apache.flink.runtime.source.coordinator.SourceCoordinatorContext",
      "getCoordinatorContext()"),
  CHECKPOINT_KIND("org.apache.flink.runtime.checkpoint.PendingCheckpoint", "getProps()"),

  CHAIN_HEADS(Owners.GRAPH, "nodeToHeadOperatorCache"),
  IS_TYPE_USED("org.apache.flink.api.dag.Transformation", "typeUsed"),
  NODE_NAME(Owners.NODE, "operatorName"),
  NODE_UID(Owners.NODE, "transformationUID"),
  NODE_MEMORY(Owners.NODE, "managedMemorySlotScopeUseCases"),
  LAST_MEMBER(Owners.MULTIPLE_INPUT + "BatchMultipleInputStreamOperatorFactory", "tailWrapper"),
  MEMBER_FACTORY(Owners.MULTIPLE_INPUT + "TableOperatorWrapper", "factory"),
  MEMBER_NAME(Owners.MULTIPLE_INPUT + "TableOperatorWrapper", "operatorName"),
  ARRAY_ELEMENT("org.apache.flink.table.runtime.typeutils.ArrayDataSerializer", "eleType"),

  ASYNC_RUNNER(
      "org.apache.flink.streaming.api.operators.async.AsyncWaitOperatorFactory", "asyncFunction"),
  ASYNC_FETCHER(Owners.OPERATORS + "AbstractAsyncFunctionRunner", "generatedFetcher"),
  IS_OUTER_SEARCH(Owners.OPERATORS + "search.AsyncVectorSearchRunner", "isLeftOuterJoin"),
  ASYNC_PARAMETERS(Owners.INFERENCE + "FunctionCallContext", "params"),
  PARAMETER_COLUMN(Owners.PLAN + "utils.FunctionCallUtil$FieldRef", "index"),

  PYTHON_CALLS(Owners.PYTHON_SCALAR, "scalarFunctions"),
  PYTHON_FORWARDED(Owners.PYTHON_SCALAR, "forwardedFieldGeneratedProjection"),
  PYTHON_INPUT(Owners.PYTHON_STATELESS, "inputType"),
  PYTHON_ARGUMENTS(Owners.PYTHON_STATELESS, "udfInputType"),
  PYTHON_RESULTS(Owners.PYTHON_STATELESS, "udfOutputType"),
  NEW_UNPICKLER(Owners.UNPICKLER, "new()"),
  UNPICKLE(Owners.UNPICKLER, "loads(byte[])"),

  API_ARGUMENTS(
      "org.apache.flink.table.expressions.resolver.rules.ResolveCallByArgumentsRule"
          + "$TableApiCallContext",
      "resolvedArgs"),
  CAST_CONTEXT("org.apache.flink.table.types.inference.utils.CastCallContext", "originalContext"),
  SQL_BINDING(Owners.INFERENCE + "CallBindingCallContext$1", "val$binding"),
  SQL_CALL(Owners.SQL + "SqlCallBinding", "getCall()"),
  SQL_SCOPE(Owners.SQL + "SqlCallBinding", "getScope()"),
  SQL_VALIDATOR(Owners.SQL + "SqlCallBinding", "getValidator()"),
  SQL_DERIVE_TYPE(Owners.SQL + "validate.SqlValidator", "deriveType(SqlValidatorScope, SqlNode)"),
  SQL_KIND(Owners.SQL + "SqlNode", "getKind()"),
  SQL_POSITION(Owners.SQL + "SqlNode", "getParserPosition()"),
  SQL_GET_OPERANDS(Owners.SQL + "SqlCall", "getOperandList()"),
  SQL_OPERANDS(Owners.SQL + "SqlBasicCall", "operandList"),
  SQL_OPERATOR(Owners.SQL + "SqlCall", "getOperator()"),
  SQL_SELECT(Owners.SQL + "validate.SelectScope", "select"),
  SQL_HAVING(Owners.SQL + "SqlSelect", "getHaving()"),
  SQL_TEXT(Owners.SQL + "SqlLiteral", "createCharString(String, SqlParserPos)"),
  SQL_ARRAY(Owners.SQL + "fun.SqlStdOperatorTable", "ARRAY_VALUE_CONSTRUCTOR"),
  SQL_NEW_CALL(Owners.SQL + "SqlOperator", "createCall(SqlParserPos, List)");

  private static final class Owners {
    static final String TABLES = "org.apache.flink.table.api.internal.TableEnvironmentImpl";
    static final String CATALOGS = "org.apache.flink.table.catalog.CatalogManager";
    static final String FUNCTION_CATALOG = "org.apache.flink.table.catalog.FunctionCatalog";
    static final String MEMORY_CATALOG = "org.apache.flink.table.catalog.GenericInMemoryCatalog";
    static final String CLIENT = "org.apache.flink.client.program.";
    static final String PROGRAM = CLIENT + "StreamContextEnvironment";
    static final String APPLICATION_EXECUTORS =
        "org.apache.flink.client.deployment.application.executors.EmbeddedExecutorServiceLoader";
    static final String RUNTIME = "org.apache.flink.runtime.";
    static final String COLLECT = "org.apache.flink.streaming.api.operators.collect.";
    static final String COLLECT_SINK =
        "org.apache.flink.table.planner.connectors.CollectDynamicSink";
    static final String GRAPH = "org.apache.flink.streaming.api.graph.StreamGraph";
    static final String PLANNER_BASE = "org.apache.flink.table.planner.delegation.PlannerBase";
    static final String PLAN = "org.apache.flink.table.planner.plan.";
    static final String INFERENCE = "org.apache.flink.table.planner.functions.inference.";
    static final String OPTIMIZER = "org.apache.calcite.plan.volcano.VolcanoPlanner";
    static final String NODE = "org.apache.flink.streaming.api.graph.StreamNode";
    static final String OPERATORS = "org.apache.flink.table.runtime.operators.";
    static final String MULTIPLE_INPUT = OPERATORS + "multipleinput.";
    static final String PYTHON_SCALAR =
        OPERATORS + "python.scalar.AbstractPythonScalarFunctionOperator";
    static final String PYTHON_STATELESS = OPERATORS + "python.AbstractStatelessFunctionOperator";
    static final String UNPICKLER =
        "org.apache.flink.api.python.shaded.net.razorvine.pickle.Unpickler";
    static final String SQL = "org.apache.calcite.sql.";
  }

  private final String owner;
  private final String member;

  FlinkInternals(String owner, String member) {
    this(owner, member, member);
  }

  /** {@code inFlink22} is the member's form there, or null if it has none and needs none. */
  FlinkInternals(String owner, String member, String inFlink22) {
    this.owner = owner;
    this.member = Flink22.isRunning() ? inFlink22 : member;
  }

  /** The members that none of the loaders has, each with its class. */
  public static List<String> missing(List<ClassLoader> loaders) {
    return Arrays.stream(values())
        .filter(FlinkInternals::isExpected)
        .filter(each -> loaders.stream().noneMatch(each::existsIn))
        .map(FlinkInternals::toString)
        .toList();
  }

  /** Whether this version of Flink should have the member. */
  public boolean isExpected() {
    return member != null;
  }

  /** Whether the object is of the class that has this member. */
  public boolean isOn(Object instance) {
    for (Class<?> type = instance.getClass(); type != null; type = type.getSuperclass()) {
      if (type.getName().equals(owner)) {
        return true;
      }
    }
    return false;
  }

  /**
   * The field's value, or the result of the method or constructor. Where a method has two forms,
   * pass the longer one's arguments.
   */
  public <T> T of(Object instance, Object... arguments) {
    return use(instance.getClass().getClassLoader(), instance, arguments);
  }

  /** The same for a static member, of the class that {@code neighbour}'s loader finds. */
  public <T> T beside(Object neighbour, Object... arguments) {
    return use(neighbour.getClass().getClassLoader(), null, arguments);
  }

  public void set(Object instance, Object value) {
    try {
      ((Field) find(instance.getClass().getClassLoader())).set(instance, value);
    } catch (ReflectiveOperationException changed) {
      throw unsupported();
    }
  }

  @Override
  public String toString() {
    return owner + "#" + member;
  }

  @SuppressWarnings("unchecked")
  private <T> T use(ClassLoader loader, Object instance, Object[] arguments) {
    try {
      AccessibleObject found = find(loader);
      if (found instanceof Field field) {
        return (T) field.get(instance);
      }
      return (T)
          (found instanceof Method method
              ? method.invoke(instance, Arrays.copyOf(arguments, method.getParameterCount()))
              : ((Constructor<?>) found).newInstance(arguments));
    } catch (InvocationTargetException failed) {
      throw failed.getCause() instanceof RuntimeException unchecked
          ? unchecked
          : new IllegalStateException(failed.getCause());
    } catch (ReflectiveOperationException changed) {
      throw unsupported();
    }
  }

  private boolean existsIn(ClassLoader loader) {
    try {
      find(loader);
      return true;
    } catch (ReflectiveOperationException absent) {
      return false;
    }
  }

  private AccessibleObject find(ClassLoader loader) throws ReflectiveOperationException {
    Class<?> type = Class.forName(owner, false, loader);
    AccessibleObject found;
    if (member.endsWith(")")) {
      found =
          Arrays.<Executable>stream(
                  member.startsWith("new(")
                      ? type.getDeclaredConstructors()
                      : type.getDeclaredMethods())
              .filter(this::matches)
              .findFirst()
              .orElseThrow(NoSuchMethodException::new);
    } else {
      found = type.getDeclaredField(member);
    }
    found.setAccessible(true);
    return found;
  }

  private boolean matches(Executable method) {
    return member.startsWith((method instanceof Method ? method.getName() : "new") + "(")
        && member.endsWith(
            Arrays.stream(method.getParameterTypes())
                .map(Class::getSimpleName)
                .collect(Collectors.joining(", ", "(", ")")));
  }

  private GpuException unsupported() {
    return GpuException.setup(
        String.format(
            "flink-gpu needs Flink 2.2 or 2.3 as Apache releases them. This Flink, %s, has no %s.",
            EnvironmentInformation.getVersion(), this));
  }
}
