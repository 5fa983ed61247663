import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableException;

/** An application of statements alone. Its first run stops half-way, to be killed. */
public class Statements {
  public static void main(String[] arguments) throws Exception {
    TableEnvironment tables = TableEnvironment.create(EnvironmentSettings.inBatchMode());
    tables.executeSql("CREATE CATALOG gpu WITH ('type' = 'gpu')");
    tables.executeSql("CREATE TABLE gpu.sys.edges (head INT, tail INT)");
    tables.executeSql("INSERT INTO gpu.sys.edges VALUES (1, 2), (2, 3)").await();
    tables.executeSql("CALL gpu.sys.bfs('edges', 'hops', 'source=1')");
    if (Files.notExists(Path.of("stalled"))) {
      Files.createFile(Path.of("stalled"));
      Thread.sleep(600_000);
    }
    try {
      tables.executeSql("CALL gpu.sys.bfs('edges', 'hops', 'source=9')");
    } catch (TableException failure) {
      System.out.println("Caught: " + failure.getMessage());
    }
    tables.executeSql("SELECT SUM(distance), (SELECT COUNT(*) FROM gpu.sys.edges) FROM gpu.sys.hops").print();
  }
}
