package org.flinkgpu.planning;

import java.io.IOException;
import java.util.List;
import java.util.function.Function;
import org.apache.flink.api.dag.Transformation;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.ExplainDetail;
import org.apache.flink.table.api.ExplainFormat;
import org.apache.flink.table.api.PlanReference;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.internal.TableEnvironmentImpl;
import org.apache.flink.table.catalog.UnresolvedIdentifier;
import org.apache.flink.table.delegation.InternalPlan;
import org.apache.flink.table.delegation.Parser;
import org.apache.flink.table.delegation.Planner;
import org.apache.flink.table.expressions.ResolvedExpression;
import org.apache.flink.table.operations.CollectModifyOperation;
import org.apache.flink.table.operations.ModifyOperation;
import org.apache.flink.table.operations.Operation;
import org.apache.flink.table.types.logical.LogicalType;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.util.function.SupplierWithException;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.embedded.PromptResults;

/**
 * Lets any thread use an environment's planner, one at a time.
 *
 * <p>Flink's planner only works on the thread that made it, where Calcite keeps its metadata
 * provider. A Python program has no say in that: py4j takes another Java thread after Ctrl-C, and
 * whenever two calls overlap.
 */
public final class SharedPlanner implements Planner, Parser {
  private final Planner planner;
  private final Object cluster;
  private int depth;

  private SharedPlanner(Planner planner) {
    this.planner = planner;
    cluster = FlinkInternals.CLUSTER.of(FlinkInternals.PLANNER_CONTEXT.of(planner));
  }

  public static void install(TableEnvironment environment) {
    TableEnvironmentImpl tables = (TableEnvironmentImpl) environment;
    if (!(tables.getPlanner() instanceof SharedPlanner)) {
      SharedPlanner shared = new SharedPlanner(tables.getPlanner());
      FlinkInternals.PLANNER.set(tables, shared);
      FlinkInternals.PARSER.set(tables.getCatalogManager(), shared);
    }
  }

  /** PyFlink asks the planner for this by name. */
  public StreamExecutionEnvironment getExecEnv() {
    return FlinkInternals.EXECUTION_ENVIRONMENT.of(planner);
  }

  /** Calls on Flink's own planner, in turn where it is shared. */
  static <T> T withOwn(Planner planner, Function<Planner, T> call) {
    return planner instanceof SharedPlanner shared
        ? shared.inTurn(() -> call.apply(shared.planner))
        : call.apply(planner);
  }

  /** Flink's own planner. */
  static Planner unwrapped(Planner planner) {
    return planner instanceof SharedPlanner shared ? shared.planner : planner;
  }

  @Override
  public Parser getParser() {
    return this;
  }

  @Override
  public List<Transformation<?>> translate(List<ModifyOperation> operations) {
    List<Transformation<?>> steps = inTurn(() -> planner.translate(operations));
    for (ModifyOperation operation : operations) {
      if (operation instanceof CollectModifyOperation query) {
        PromptResults.install(query);
      }
    }
    return steps;
  }

  @Override
  public String explain(
      List<Operation> operations, ExplainFormat format, ExplainDetail... details) {
    return inTurn(() -> planner.explain(operations, format, details));
  }

  @Override
  public InternalPlan loadPlan(PlanReference reference) throws IOException {
    return inTurn(() -> planner.loadPlan(reference));
  }

  @Override
  public InternalPlan compilePlan(List<ModifyOperation> operations) {
    return inTurn(() -> planner.compilePlan(operations));
  }

  @Override
  public List<Transformation<?>> translatePlan(InternalPlan plan) {
    return inTurn(() -> planner.translatePlan(plan));
  }

  @Override
  public String explainPlan(InternalPlan plan, ExplainDetail... details) {
    return inTurn(() -> planner.explainPlan(plan, details));
  }

  @Override
  public List<Operation> parse(String statement) {
    return inTurn(() -> planner.getParser().parse(statement));
  }

  @Override
  public UnresolvedIdentifier parseIdentifier(String identifier) {
    return inTurn(() -> planner.getParser().parseIdentifier(identifier));
  }

  @Override
  public ResolvedExpression parseSqlExpression(String sql, RowType input, LogicalType output) {
    return inTurn(() -> planner.getParser().parseSqlExpression(sql, input, output));
  }

  @Override
  public String[] getCompletionHints(String statement, int position) {
    return inTurn(() -> planner.getParser().getCompletionHints(statement, position));
  }

  private synchronized <T, E extends Exception> T inTurn(SupplierWithException<T, E> call)
      throws E {
    // Setting the provider is what stores it for the calling thread.
    Object provider = FlinkInternals.GET_METADATA.of(cluster);
    FlinkInternals.SET_METADATA.of(cluster, provider);
    depth++;
    try {
      return call.get();
    } finally {
      if (--depth == 0) {
        forgetPlans();
      }
    }
  }

  /** Calcite would keep old plans, and with them the persisted tables that they read. */
  private void forgetPlans() {
    FlinkInternals.FORGET_METADATA.of(cluster);
    Object optimizer = FlinkInternals.OPTIMIZER.of(cluster);
    FlinkInternals.FORGET_PLANS.of(optimizer);
    FlinkInternals.FIRST_PLAN.set(optimizer, null);
    FlinkInternals.LAST_PLAN.set(optimizer, null);
  }
}
