// Written by `make declarations`, from flink_gpu/worker/serving/algorithms. Do not edit.
package org.flinkgpu.api;

import java.util.List;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.api.Table;

/**
 * The algorithms of {@link Gpu}. Each runs now, on a table that ends. An {@code output} names a
 * persisted table, and a {@code folder} a model's.
 */
public abstract class Algorithms {
  Algorithms() {}

  abstract JsonNode run(String algorithm, Table input, String output, Settings<?> settings)
      throws InterruptedException;

  /** Factorises a table of ratings. The model gives the score of a user and an item. */
  public TrainedModel als(Table input, String folder, Als settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("als", input, folder, settings));
  }

  /** The settings of {@link #als}. */
  public static final class Als extends Settings<Als> {
    public Als() { super(Als::new); }

    /** The values in each vector. Unset, 32. */
    public Als rank(long value) { return with("rank", value); }

    /** Columns of integer or string ids. Unset, user. */
    public Als user(String value) { return with("user", value); }

    /** Columns of integer or string ids. Unset, item. */
    public Als item(String value) { return with("item", value); }

    /**
     * A column of numbers. With {@code implicit}, an empty name counts each row as one event.
     * Unset, rating.
     */
    public Als rating(String value) { return with("rating", value); }

    /**
     * The numbers are counts or strengths, and every pair that has none is a weak "no". Unset,
     * false.
     */
    public Als implicit(boolean value) { return with("implicit", value); }

    /** How often users and items are solved for in turn. Unset, 10. */
    public Als iterations(long value) { return with("iterations", value); }

    /** The ridge on each vector, for each of its ratings. Unset, 0.1. */
    public Als regularization(double value) { return with("regularization", value); }

    /**
     * With {@code implicit}, a pair's confidence is 1 + alpha times its summed rating. Unset, 1.
     */
    public Als alpha(double value) { return with("alpha", value); }

    /** Seeds the first vectors. Unset, 0. */
    public Als seed(long value) { return with("seed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public Als workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public Als device(String value) { return with("device", value); }

    /**
     * A name under which the users' {@code id}, {@code vector} and {@code bias} are persisted too.
     */
    public Als users(String value) { return with("users", value); }

    /**
     * A name under which the items' {@code id}, {@code vector} and {@code bias} are persisted too.
     */
    public Als items(String value) { return with("items", value); }
  }

  /** The paths of fewest edges, as {@code node}, {@code distance} and {@code predecessor}. */
  public ResultTable bfs(Table input, String output, Bfs settings)
      throws InterruptedException {
    return new ResultTable((Gpu) this, output, run("bfs", input, output, settings));
  }

  /** The settings of {@link #bfs}. */
  public static final class Bfs extends Settings<Bfs> {
    private Bfs() { super(Bfs::new); }

    /** An id or several, from which distances count. */
    public static Bfs source(String... value) { return new Bfs().with("source", value); }

    /** An id or several, from which distances count. */
    public static Bfs source(long... value) { return new Bfs().with("source", value); }

    /** A node that is not reached within it has a NULL distance and predecessor. */
    public Bfs maxDistance(long value) { return with("max_distance", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, head.
     */
    public Bfs head(String value) { return with("head", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, tail.
     */
    public Bfs tail(String value) { return with("tail", value); }

    /** A table of one column, or with a column {@code node}, that adds nodes without edges. */
    public Bfs nodes(Table value) { return with("nodes", value); }

    /** False makes every edge lead both ways. Unset, true. */
    public Bfs directed(boolean value) { return with("directed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public Bfs workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public Bfs device(String value) { return with("device", value); }
  }

  /** The components of a table of edges, as {@code node} and {@code component}. */
  public ResultTable connectedComponents(Table input, String output, ConnectedComponents settings)
      throws InterruptedException {
    return new ResultTable((Gpu) this, output, run("connected_components", input, output, settings));
  }

  /** The settings of {@link #connectedComponents}. */
  public static final class ConnectedComponents extends Settings<ConnectedComponents> {
    public ConnectedComponents() { super(ConnectedComponents::new); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, head.
     */
    public ConnectedComponents head(String value) { return with("head", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, tail.
     */
    public ConnectedComponents tail(String value) { return with("tail", value); }

    /** A table of one column, or with a column {@code node}, that adds nodes without edges. */
    public ConnectedComponents nodes(Table value) { return with("nodes", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public ConnectedComponents workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public ConnectedComponents device(String value) { return with("device", value); }
  }

  /** Ranks the head and the tail of each edge of a table among all entities of a model. */
  public Figures evaluateEmbeddings(Table input, String folder, EvaluateEmbeddings settings)
      throws InterruptedException {
    return new Figures(run("evaluate_embeddings", input, folder, settings));
  }

  /** The settings of {@link #evaluateEmbeddings}. */
  public static final class EvaluateEmbeddings extends Settings<EvaluateEmbeddings> {
    public EvaluateEmbeddings() { super(EvaluateEmbeddings::new); }

    /**
     * Other true edges, usually the training and validation tables. Like the other test edges, they
     * do not count against a rank.
     */
    public EvaluateEmbeddings known(Table... value) { return with("known", List.of(value)); }

    /** Rank among a sample of this many entities, for huge graphs. */
    public EvaluateEmbeddings candidates(long value) { return with("candidates", value); }

    /** Seeds that sample. Unset, 0. */
    public EvaluateEmbeddings seed(long value) { return with("seed", value); }

    /** Further k, beside 1, 3 and 10, for the share of ranks of at most k. */
    public EvaluateEmbeddings hits(int... value) { return with("hits", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public EvaluateEmbeddings device(String value) { return with("device", value); }
  }

  /** Measures a recommender network on labelled rows. */
  public Figures evaluateRecommender(Table input, String folder, EvaluateRecommender settings)
      throws InterruptedException {
    return new Figures(run("evaluate_recommender", input, folder, settings));
  }

  /** The settings of {@link #evaluateRecommender}. */
  public static final class EvaluateRecommender extends Settings<EvaluateRecommender> {
    public EvaluateRecommender() { super(EvaluateRecommender::new); }

    /** The positive value, where this table spells its two labels otherwise than training's. */
    public EvaluateRecommender positive(String value) { return with("positive", value); }

    /** The positive value, where this table spells its two labels otherwise than training's. */
    public EvaluateRecommender positive(long value) { return with("positive", value); }

    /** The positive value, where this table spells its two labels otherwise than training's. */
    public EvaluateRecommender positive(double value) { return with("positive", value); }

    /** The positive value, where this table spells its two labels otherwise than training's. */
    public EvaluateRecommender positive(boolean value) { return with("positive", value); }

    /** A column of numbers that say how much each row counts. */
    public EvaluateRecommender weight(String value) { return with("weight", value); }

    /**
     * A column, such as the user, within whose groups the rows are ranked for {@code recall} and
     * {@code ndcg}.
     */
    public EvaluateRecommender by(String value) { return with("by", value); }

    /** How many of a group's best rows count for those. Unset, 10. */
    public EvaluateRecommender k(long value) { return with("k", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public EvaluateRecommender workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public EvaluateRecommender device(String value) { return with("device", value); }
  }

  /** Clusters a column of vectors. The model gives a vector's cluster. */
  public TrainedModel kmeans(Table input, String folder, KMeans settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("kmeans", input, folder, settings));
  }

  /** The settings of {@link #kmeans}. */
  public static final class KMeans extends Settings<KMeans> {
    private KMeans() { super(KMeans::new); }

    /** The number of clusters. */
    public static KMeans k(long value) { return new KMeans().with("k", value); }

    /** The column of vectors. Unset, vector. */
    public KMeans vector(String value) { return with("vector", value); }

    /** The {@code k} centres to start from. Unset, greedy k-means++ chooses them from a sample. */
    public KMeans init(double[][] value) { return with("init", value); }

    /** Run this many rounds, or fewer if nothing moves, and do not ask for convergence. */
    public KMeans iterations(long value) { return with("iterations", value); }

    /** Raise {@code NumericalError} if this many rounds do not converge. Unset, 300. */
    public KMeans maxIterations(long value) { return with("max_iterations", value); }

    /**
     * Converged is when the centres' squared movement is at most this times the mean variance of a
     * column. Unset, 1e-4.
     */
    public KMeans tolerance(double value) { return with("tolerance", value); }

    /** Seeds the choice of the first centres. Unset, 0. */
    public KMeans seed(long value) { return with("seed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public KMeans workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public KMeans device(String value) { return with("device", value); }
  }

  /**
   * Fits a linear model, without an intercept, by least squares. The model gives a row's fitted
   * value.
   */
  public TrainedModel lstsq(Table input, String folder, Lstsq settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("lstsq", input, folder, settings));
  }

  /** The settings of {@link #lstsq}. */
  public static final class Lstsq extends Settings<Lstsq> {
    public Lstsq() { super(Lstsq::new); }

    /** The penalty on the squared coefficients. Unset, 0.0. */
    public Lstsq ridge(double value) { return with("ridge", value); }

    /** For a sparse matrix, the relative residual of the normal equations. Unset, 1e-12. */
    public Lstsq tolerance(double value) { return with("tolerance", value); }

    /**
     * Raise {@code NumericalError} after this many. Unset, ten a column and at least 1,000. A dense
     * matrix is factorised, and takes neither option.
     */
    public Lstsq maxIterations(long value) { return with("max_iterations", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public Lstsq workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public Lstsq device(String value) { return with("device", value); }

    /**
     * The matrix's columns: one of vectors, or two, of indices and of entries. Unset, {@code
     * vector}, or {@code indices} and {@code entries}.
     */
    public Lstsq matrix(String... value) { return with("matrix", value); }

    /** The column to predict: numbers, or vectors for several at once. Unset, target. */
    public Lstsq target(String value) { return with("target", value); }
  }

  /** PageRank of a table of edges, as {@code node} and {@code score}. */
  public ResultTable pagerank(Table input, String output, PageRank settings)
      throws InterruptedException {
    return new ResultTable((Gpu) this, output, run("pagerank", input, output, settings));
  }

  /** The settings of {@link #pagerank}. */
  public static final class PageRank extends Settings<PageRank> {
    public PageRank() { super(PageRank::new); }

    /** The chance that the walk follows an edge, and does not restart. Unset, 0.85. */
    public PageRank damping(double value) { return with("damping", value); }

    /** An id or several. The walk then restarts only there: personalised PageRank. */
    public PageRank sources(String... value) { return with("sources", value); }

    /** An id or several. The walk then restarts only there: personalised PageRank. */
    public PageRank sources(long... value) { return with("sources", value); }

    /** Run exactly this many rounds, and do not ask for convergence. */
    public PageRank iterations(long value) { return with("iterations", value); }

    /** Raise {@code NumericalError} if this many rounds do not converge. Unset, 1,000. */
    public PageRank maxIterations(long value) { return with("max_iterations", value); }

    /** Converged is when the scores change by at most this in all. Unset, 1e-8. */
    public PageRank tolerance(double value) { return with("tolerance", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, head.
     */
    public PageRank head(String value) { return with("head", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, tail.
     */
    public PageRank tail(String value) { return with("tail", value); }

    /** A column of finite numbers that are not negative. */
    public PageRank weight(String value) { return with("weight", value); }

    /** A table of one column, or with a column {@code node}, that adds nodes without edges. */
    public PageRank nodes(Table value) { return with("nodes", value); }

    /** False makes every edge lead both ways. Unset, true. */
    public PageRank directed(boolean value) { return with("directed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public PageRank workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public PageRank device(String value) { return with("device", value); }
  }

  /**
   * Finds the principal components of a matrix's rows. The model gives a row's coordinates along
   * them.
   */
  public TrainedModel pca(Table input, String folder, Pca settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("pca", input, folder, settings));
  }

  /** The settings of {@link #pca}. */
  public static final class Pca extends Settings<Pca> {
    private Pca() { super(Pca::new); }

    /** How many singular values or components to find. */
    public static Pca k(long value) { return new Pca().with("k", value); }

    /** The relative residual to iterate to. Unset, 1e-4 for float32 and 1e-8 for float64. */
    public Pca tolerance(double value) { return with("tolerance", value); }

    /** Raise {@code NumericalError} after this many passes over the matrix. Unset, 300. */
    public Pca maxIterations(long value) { return with("max_iterations", value); }

    /** Seeds the random start. Unset, 0. */
    public Pca seed(long value) { return with("seed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public Pca workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public Pca device(String value) { return with("device", value); }

    /**
     * The matrix's columns: one of vectors; two, of indices and of entries; or three, of row
     * numbers, column numbers and entries. Unset, {@code vector}, or {@code indices} and {@code
     * entries}, or {@code row_index}, {@code column_index} and {@code entry}.
     */
    public Pca matrix(String... value) { return with("matrix", value); }
  }

  /**
   * The lightest paths along a table of edges, as {@code node}, {@code distance} and {@code
   * predecessor}.
   */
  public ResultTable shortestPaths(Table input, String output, ShortestPaths settings)
      throws InterruptedException {
    return new ResultTable((Gpu) this, output, run("shortest_paths", input, output, settings));
  }

  /** The settings of {@link #shortestPaths}. */
  public static final class ShortestPaths extends Settings<ShortestPaths> {
    private ShortestPaths() { super(ShortestPaths::new); }

    /** An id or several, from which distances count. */
    public static ShortestPaths source(String... value) { return new ShortestPaths().with("source", value); }

    /** An id or several, from which distances count. */
    public static ShortestPaths source(long... value) { return new ShortestPaths().with("source", value); }

    /** A node that is not reached within it has a NULL distance and predecessor. */
    public ShortestPaths maxDistance(double value) { return with("max_distance", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, head.
     */
    public ShortestPaths head(String value) { return with("head", value); }

    /**
     * The columns that an edge leads from and to. Both hold integers, or both strings. Unset, tail.
     */
    public ShortestPaths tail(String value) { return with("tail", value); }

    /** A column of finite numbers that are not negative. Unset, weight. */
    public ShortestPaths weight(String value) { return with("weight", value); }

    /** A table of one column, or with a column {@code node}, that adds nodes without edges. */
    public ShortestPaths nodes(Table value) { return with("nodes", value); }

    /** False makes every edge lead both ways. Unset, true. */
    public ShortestPaths directed(boolean value) { return with("directed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public ShortestPaths workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public ShortestPaths device(String value) { return with("device", value); }
  }

  /**
   * The largest singular values of a matrix, and the rows of U as {@code id} and {@code vector}.
   */
  public ResultTable svd(Table input, String output, Svd settings)
      throws InterruptedException {
    return new ResultTable((Gpu) this, output, run("svd", input, output, settings));
  }

  /** The settings of {@link #svd}. */
  public static final class Svd extends Settings<Svd> {
    private Svd() { super(Svd::new); }

    /** How many singular values or components to find. */
    public static Svd k(long value) { return new Svd().with("k", value); }

    /** The relative residual to iterate to. Unset, 1e-4 for float32 and 1e-8 for float64. */
    public Svd tolerance(double value) { return with("tolerance", value); }

    /** Raise {@code NumericalError} after this many passes over the matrix. Unset, 300. */
    public Svd maxIterations(long value) { return with("max_iterations", value); }

    /** Seeds the random start. Unset, 0. */
    public Svd seed(long value) { return with("seed", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public Svd workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public Svd device(String value) { return with("device", value); }

    /**
     * The matrix's columns: one of vectors; two, of indices and of entries; or three, of row
     * numbers, column numbers and entries. Unset, {@code vector}, or {@code indices} and {@code
     * entries}, or {@code row_index}, {@code column_index} and {@code entry}.
     */
    public Svd matrix(String... value) { return with("matrix", value); }

    /**
     * The column that gives the rows their {@code id}. Unset, {@code id} if there is one, and else
     * their numbers.
     */
    public Svd index(String value) { return with("index", value); }

    /**
     * A name under which the rows of V are persisted too, with a column's number as their {@code
     * id}.
     */
    public Svd v(String value) { return with("v", value); }
  }

  /** Trains a vector for each entity and relation of a table of edges. The model scores an edge. */
  public TrainedModel trainEmbeddings(Table input, String folder, TrainEmbeddings settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("train_embeddings", input, folder, settings));
  }

  /** The settings of {@link #trainEmbeddings}. */
  public static final class TrainEmbeddings extends Settings<TrainEmbeddings> {
    public TrainEmbeddings() { super(TrainEmbeddings::new); }

    /** The decoder: complex, distmult, dot, transe or rotate. Unset, it suits {@code directed}. */
    public TrainEmbeddings model(String value) { return with("model", value); }

    /** Edges that are ranked after each epoch. The best epoch's vectors are kept. */
    public TrainEmbeddings validation(Table value) { return with("validation", value); }

    /**
     * Other true edges, such as the test split. They are not learnt from; they only do not count
     * against a validation rank.
     */
    public TrainEmbeddings known(Table... value) { return with("known", List.of(value)); }

    /** "fast" or "best". Other settings override it. */
    public TrainEmbeddings preset(String value) { return with("preset", value); }

    /** Go on from the checkpoint in {@code output}, if there is one. Unset, false. */
    public TrainEmbeddings resume(boolean value) { return with("resume", value); }

    /** A model's folder. Names that it knows start from its vectors. */
    public TrainEmbeddings warmStart(String value) { return with("warm_start", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public TrainEmbeddings device(String value) { return with("device", value); }

    /** How many ranks share the partitions and train at once. Unset, 1. */
    public TrainEmbeddings workers(long value) { return with("workers", value); }

    /**
     * How often training starts again from its checkpoint after a failure. Unset, Flink's restart
     * strategy decides.
     */
    public TrainEmbeddings restarts(long value) { return with("restarts", value); }

    /** A name under which the entities' {@code id} and {@code vector} are persisted too. */
    public TrainEmbeddings entities(String value) { return with("entities", value); }

    /** Whether an edge differs from its reverse. Unset, true. */
    public TrainEmbeddings directed(boolean value) { return with("directed", value); }

    /** Floats in an entity's vector. Unset, 200. */
    public TrainEmbeddings dim(long value) { return with("dim", value); }

    /** Passes over the edges. */
    public TrainEmbeddings epochs(long value) { return with("epochs", value); }

    /** Edges in a step. */
    public TrainEmbeddings batchSize(long value) { return with("batch_size", value); }

    /** Parts of a batch, each with its own negatives. */
    public TrainEmbeddings chunks(long value) { return with("chunks", value); }

    /** Negatives that a chunk's edges share. */
    public TrainEmbeddings negatives(long value) { return with("negatives", value); }

    /** Where negatives come from. One of uniform, degree, batch, all. */
    public TrainEmbeddings sampler(String value) { return with("sampler", value); }

    /** Share of negatives drawn uniformly by the degree and batch samplers. */
    public TrainEmbeddings uniformFraction(double value) { return with("uniform_fraction", value); }

    /** The loss. One of softmax, margin, logistic, self_adversarial. Unset, softmax. */
    public TrainEmbeddings loss(String value) { return with("loss", value); }

    /** The margin loss's gap; the logistic losses add it to every score. */
    public TrainEmbeddings margin(double value) { return with("margin", value); }

    /** How sharply the self_adversarial loss favours hard negatives. */
    public TrainEmbeddings temperature(double value) { return with("temperature", value); }

    /** Weight of the relation-prediction term. */
    public TrainEmbeddings relationLoss(double value) { return with("relation_loss", value); }

    /** Weight of the N3 regulariser. Unset, short trials choose it. */
    public TrainEmbeddings n3(double value) { return with("n3", value); }

    /** Weight of the neighbours in a node's vector, for dot on an undirected graph. */
    public TrainEmbeddings smoothing(double value) { return with("smoothing", value); }

    /** The update rule. One of adagrad, rowwise_adagrad, adam, sgd. Unset, adagrad. */
    public TrainEmbeddings optimizer(String value) { return with("optimizer", value); }

    /** The step size. */
    public TrainEmbeddings learningRate(double value) { return with("learning_rate", value); }

    /** Standard deviation of the first vectors. */
    public TrainEmbeddings initScale(double value) { return with("init_scale", value); }

    /** Stop after this many epochs without a better validation MRR. */
    public TrainEmbeddings patience(long value) { return with("patience", value); }

    /** Most validation edges ranked after each epoch. Unset, 5000. */
    public TrainEmbeddings validationEdges(long value) { return with("validation_edges", value); }

    /** Epochs between checkpoints; by default at most one a minute. */
    public TrainEmbeddings checkpointEvery(long value) { return with("checkpoint_every", value); }

    /** Precision of a step's matrix products on a GPU. One of bf16, tf32, fp32. */
    public TrainEmbeddings gpuPrecision(String value) { return with("gpu_precision", value); }

    /** Use fused kernels, and on a GPU a CUDA graph. Unset, true. */
    public TrainEmbeddings fused(boolean value) { return with("fused", value); }

    /** Host memory that each worker's training may take, such as 4gb. */
    public TrainEmbeddings memoryBudget(String value) { return with("memory_budget", value); }

    /** GPU memory that each worker's training may take, such as 4gb. */
    public TrainEmbeddings deviceBudget(String value) { return with("device_budget", value); }

    /** Where the entities' vectors live. One of device, host, disk. */
    public TrainEmbeddings placement(String value) { return with("placement", value); }

    /** Parts that the entities are cut into. */
    public TrainEmbeddings partitions(long value) { return with("partitions", value); }

    /** Partitions that a worker trains on at a time. */
    public TrainEmbeddings bufferPartitions(long value) { return with("buffer_partitions", value); }

    /** Folder for the disk placement's partitions; else the output. */
    public TrainEmbeddings swapDir(String value) { return with("swap_dir", value); }

    /** Seed of the first vectors, the shuffles and the negatives. Unset, 0. */
    public TrainEmbeddings seed(long value) { return with("seed", value); }
  }

  /**
   * Trains a network on labelled rows. The model gives a row's probability of a yes, or a number.
   */
  public TrainedModel trainRecommender(Table input, String folder, TrainRecommender settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("train_recommender", input, folder, settings));
  }

  /** The settings of {@link #trainRecommender}. */
  public static final class TrainRecommender extends Settings<TrainRecommender> {
    private TrainRecommender() { super(TrainRecommender::new); }

    /** The column to predict, or several with commas between them. */
    public static TrainRecommender label(String value) { return new TrainRecommender().with("label", value); }

    /** Columns of numbers or vectors. A bare name is normalised. */
    public TrainRecommender dense(String... value) { return with("dense", value); }

    /** Columns of strings, integers or lists of them. */
    public TrainRecommender categorical(String... value) { return with("categorical", value); }

    /** Combinations of categorical or bucketed features, such as age with job. */
    public TrainRecommender crosses(String[]... value) { return with("crosses", value); }

    /**
     * The ranges that a bare dense column of numbers is also cut into, at its quantiles, or 0.
     * Unset, 64.
     */
    public TrainRecommender buckets(long value) { return with("buckets", value); }

    /** The labels' value that means yes. */
    public TrainRecommender positive(String value) { return with("positive", value); }

    /** The labels' value that means yes. */
    public TrainRecommender positive(long value) { return with("positive", value); }

    /** The labels' value that means yes. */
    public TrainRecommender positive(double value) { return with("positive", value); }

    /** The labels' value that means yes. */
    public TrainRecommender positive(boolean value) { return with("positive", value); }

    /** The labels that are numbers to predict. */
    public TrainRecommender regression(String... value) { return with("regression", value); }

    /** A column of numbers that say how much each row counts. */
    public TrainRecommender weight(String value) { return with("weight", value); }

    /** The network: wide_deep (the default), deepfm, dlrm or dcn_v2. */
    public TrainRecommender model(String value) { return with("model", value); }

    /**
     * Rows that are scored after each epoch. The epoch of the lowest loss is kept. Unset, some rows
     * of {@code table} are held out for that, unless {@code epochs} is set.
     */
    public TrainRecommender validation(Table value) { return with("validation", value); }

    /**
     * Go on from any checkpoint in {@code output}, on the same rows and any number of workers.
     * Unset, false.
     */
    public TrainRecommender resume(boolean value) { return with("resume", value); }

    /** A model's folder to start from. Its vocabularies grow by the table's new values. */
    public TrainRecommender warmStart(String value) { return with("warm_start", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public TrainRecommender workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public TrainRecommender device(String value) { return with("device", value); }

    /**
     * How often all ranks start again from their checkpoint after a failure. Unset, Flink's restart
     * strategy decides.
     */
    public TrainRecommender restarts(long value) { return with("restarts", value); }

    /** Pairs of a column of lists and the categorical feature whose earlier values it holds. */
    public TrainRecommender history(String[]... value) { return with("history", value); }

    /** Values in a feature's vector. Unset, 16. */
    public TrainRecommender dim(long value) { return with("dim", value); }

    /** Widths of the hidden layers. Unset, 256, 128. */
    public TrainRecommender hidden(int... value) { return with("hidden", value); }

    /** dlrm: hidden widths for the dense features. */
    public TrainRecommender bottom(int... value) { return with("bottom", value); }

    /** dcn_v2: the number of cross layers. */
    public TrainRecommender crossLayers(long value) { return with("cross_layers", value); }

    /** dcn_v2: their rank, if low. */
    public TrainRecommender crossRank(long value) { return with("cross_rank", value); }

    /** Share of hidden units dropped in a step. Unset, 0.0. */
    public TrainRecommender dropout(double value) { return with("dropout", value); }

    /** Penalty on the squared vectors that a row uses. Unset, 0.0. */
    public TrainRecommender l2(double value) { return with("l2", value); }

    /** Passes over the table. */
    public TrainRecommender epochs(long value) { return with("epochs", value); }

    /** Rows in a step, over all workers. */
    public TrainRecommender batchSize(long value) { return with("batch_size", value); }

    /** Draw the rows in a new order in each epoch. Unset, true. */
    public TrainRecommender shuffle(boolean value) { return with("shuffle", value); }

    /** Adam's step size, for the dense layers. Unset, 0.001. */
    public TrainRecommender learningRate(double value) { return with("learning_rate", value); }

    /** The tables' update rule. One of adagrad, rowwise_adagrad, adam, sgd. Unset, adagrad. */
    public TrainRecommender sparseOptimizer(String value) { return with("sparse_optimizer", value); }

    /** The tables' step size. */
    public TrainRecommender sparseLearningRate(double value) { return with("sparse_learning_rate", value); }

    /** Share of the rows that judge each epoch, where there is no validation table. */
    public TrainRecommender holdout(double value) { return with("holdout", value); }

    /** Stop after this many epochs without a lower validation loss. */
    public TrainRecommender patience(long value) { return with("patience", value); }

    /** Steps between checkpoints within an epoch. */
    public TrainRecommender checkpointEvery(long value) { return with("checkpoint_every", value); }

    /** Tables of at least this many rows are sharded over the workers. Unset, 2048. */
    public TrainRecommender shardRows(long value) { return with("shard_rows", value); }

    /** Device memory for a worker's tables, such as 4gb. */
    public TrainRecommender deviceBudget(String value) { return with("device_budget", value); }

    /** Of the dense layers on a GPU. One of bf16, tf32, fp32. Unset, bf16. */
    public TrainRecommender gpuPrecision(String value) { return with("gpu_precision", value); }

    /** Replay a built-in network's steps as a CUDA graph. Unset, true. */
    public TrainRecommender cudaGraph(boolean value) { return with("cuda_graph", value); }

    /** Seed of the first weights and the shuffles. Unset, 0. */
    public TrainRecommender seed(long value) { return with("seed", value); }
  }

  /**
   * Learns vectors for users and items from clicks. The model scores a pair, or gives either's
   * vector.
   */
  public TrainedModel twoTower(Table input, String folder, TwoTower settings)
      throws InterruptedException {
    return new TrainedModel((Gpu) this, folder, run("two_tower", input, folder, settings));
  }

  /** The settings of {@link #twoTower}. */
  public static final class TwoTower extends Settings<TwoTower> {
    public TwoTower() { super(TwoTower::new); }

    /** The columns of the user's features, with that of the ids first. */
    public TwoTower user(String... value) { return with("user", value); }

    /** The columns of the item's features, with that of the ids first. */
    public TwoTower item(String... value) { return with("item", value); }

    /** Rows that are scored after each epoch. The epoch of the lowest loss is kept. */
    public TwoTower validation(Table value) { return with("validation", value); }

    /** Go on from any checkpoint in {@code output}, on the same rows. Unset, false. */
    public TwoTower resume(boolean value) { return with("resume", value); }

    /** A model's folder to start from. Its vocabularies grow by the table's new values. */
    public TwoTower warmStart(String value) { return with("warm_start", value); }

    /** The number of ranks. Unset, one for each GPU, up to the parallelism. */
    public TwoTower workers(long value) { return with("workers", value); }

    /** auto, cpu, cuda or cuda:N. Unset, the option {@code gpu.device}. */
    public TwoTower device(String value) { return with("device", value); }

    /** How often all ranks start again after a failure. Unset, Flink's restart strategy decides. */
    public TwoTower restarts(long value) { return with("restarts", value); }

    /** Values in a feature's vector, and in a user's or an item's. Unset, 128. */
    public TwoTower dim(long value) { return with("dim", value); }

    /** Widths of each tower's hidden layers. */
    public TwoTower hidden(int... value) { return with("hidden", value); }

    /** Share of hidden units dropped in a step. Unset, 0.0. */
    public TwoTower dropout(double value) { return with("dropout", value); }

    /** Penalty on the squared vectors that a row uses. Unset, 0.0. */
    public TwoTower l2(double value) { return with("l2", value); }

    /** Passes over the table. */
    public TwoTower epochs(long value) { return with("epochs", value); }

    /** Rows in a step, over all workers. */
    public TwoTower batchSize(long value) { return with("batch_size", value); }

    /** Draw the rows in a new order in each epoch. Unset, true. */
    public TwoTower shuffle(boolean value) { return with("shuffle", value); }

    /** Adam's step size, for the dense layers. Unset, 0.001. */
    public TwoTower learningRate(double value) { return with("learning_rate", value); }

    /** The tables' update rule. One of adagrad, rowwise_adagrad, adam, sgd. Unset, adagrad. */
    public TwoTower sparseOptimizer(String value) { return with("sparse_optimizer", value); }

    /** The tables' step size. */
    public TwoTower sparseLearningRate(double value) { return with("sparse_learning_rate", value); }

    /** Share of the rows that judge each epoch, where there is no validation table. */
    public TwoTower holdout(double value) { return with("holdout", value); }

    /** Stop after this many epochs without a lower validation loss. */
    public TwoTower patience(long value) { return with("patience", value); }

    /** Steps between checkpoints within an epoch. */
    public TwoTower checkpointEvery(long value) { return with("checkpoint_every", value); }

    /** Tables of at least this many rows are sharded over the workers. Unset, 2048. */
    public TwoTower shardRows(long value) { return with("shard_rows", value); }

    /** Device memory for a worker's tables, such as 4gb. */
    public TwoTower deviceBudget(String value) { return with("device_budget", value); }

    /** Of the dense layers on a GPU. One of bf16, tf32, fp32. Unset, bf16. */
    public TwoTower gpuPrecision(String value) { return with("gpu_precision", value); }

    /** Replay a built-in network's steps as a CUDA graph. Unset, true. */
    public TwoTower cudaGraph(boolean value) { return with("cuda_graph", value); }

    /** Seed of the first weights and the shuffles. Unset, 0. */
    public TwoTower seed(long value) { return with("seed", value); }

    /** What the cosines are divided by before the softmax. Unset, 0.14. */
    public TwoTower temperature(double value) { return with("temperature", value); }
  }
}
