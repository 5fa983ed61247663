package org.flinkgpu.sql.functions;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.TreeSet;
import org.apache.flink.configuration.ReadableConfig;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.catalog.CatalogBaseTable;
import org.apache.flink.table.catalog.CatalogTable;
import org.apache.flink.table.catalog.GenericInMemoryCatalog;
import org.apache.flink.table.catalog.ObjectPath;
import org.apache.flink.table.catalog.exceptions.DatabaseNotExistException;
import org.apache.flink.table.catalog.exceptions.TableAlreadyExistException;
import org.apache.flink.table.catalog.exceptions.TableNotExistException;
import org.apache.flink.table.factories.FactoryUtil;
import org.flinkgpu.FlinkInternals;
import org.flinkgpu.GpuException;
import org.flinkgpu.jobs.Recovery;
import org.flinkgpu.sql.cache.GpuCacheFactory;
import org.flinkgpu.sql.cache.StoredTables;

/** A catalog in memory whose default database also has every persisted table, under its name. */
abstract class TableCatalog extends GenericInMemoryCatalog {
  private final StoredTables stored;

  TableCatalog(String name, ReadableConfig settings) {
    super(name, "sys");
    stored = new StoredTables(settings);
  }

  @Override
  public List<String> listTables(String database) throws DatabaseNotExistException {
    Set<String> names = new TreeSet<>(super.listTables(database));
    if (database.equals(getDefaultDatabase())) {
      names.addAll(stored.names());
    }
    return List.copyOf(names);
  }

  @Override
  public boolean tableExists(ObjectPath path) {
    return super.tableExists(path) || persisted(path).isPresent();
  }

  @Override
  public CatalogBaseTable getTable(ObjectPath path) throws TableNotExistException {
    if (super.tableExists(path)) {
      return super.getTable(path);
    }
    Schema schema = persisted(path).orElseThrow(() -> new TableNotExistException(getName(), path));
    return CatalogTable.newBuilder().schema(schema).options(connected(path, Map.of())).build();
  }

  /** A table without another connector becomes a persisted one with its first insert. */
  @Override
  public void createTable(ObjectPath path, CatalogBaseTable table, boolean ignoreIfExists)
      throws TableAlreadyExistException, DatabaseNotExistException {
    boolean isOwn =
        isInDefault(path)
            && table instanceof CatalogTable
            && isPersisted(connected(path, table.getOptions()));
    CatalogBaseTable declared =
        isOwn ? ((CatalogTable) table).copy(connected(path, table.getOptions())) : table;
    if (isOwn && Recovery.isRepeating()) { // The rows that it finds are this statement's own.
      FlinkInternals.MEMORY_TABLES
          .<Map<ObjectPath, CatalogBaseTable>>of(this)
          .putIfAbsent(path, declared);
      return;
    }
    super.createTable(path, declared, ignoreIfExists);
  }

  @Override
  public void dropTable(ObjectPath path, boolean ignoreIfNotExists) throws TableNotExistException {
    Map<String, String> options =
        super.tableExists(path) ? super.getTable(path).getOptions() : connected(path, Map.of());
    boolean hasRows =
        isPersisted(options)
            && path.getObjectName().equals(options.get(GpuCacheFactory.NAME.key()))
            && persisted(path).isPresent();
    if (hasRows) {
      stored.drop(path.getObjectName());
    }
    super.dropTable(path, ignoreIfNotExists || hasRows);
  }

  @Override
  public void alterTable(ObjectPath path, CatalogBaseTable table, boolean ignoreIfNotExists)
      throws TableNotExistException {
    requireDeclared(path);
    super.alterTable(path, table, ignoreIfNotExists);
  }

  @Override
  public void renameTable(ObjectPath path, String name, boolean ignoreIfNotExists)
      throws TableNotExistException, TableAlreadyExistException {
    requireDeclared(path);
    super.renameTable(path, name, ignoreIfNotExists);
  }

  private void requireDeclared(ObjectPath path) {
    if (persisted(path).isPresent()) {
      throw GpuException.usage(
          String.format(
              "The persisted table '%s' cannot be altered or renamed. Copy it with CREATE TABLE ... AS,"
                  + " or give a query options with a hint.",
              path.getObjectName()));
    }
  }

  private Optional<Schema> persisted(ObjectPath path) {
    return isInDefault(path) ? stored.schemaOf(path.getObjectName()) : Optional.empty();
  }

  private boolean isInDefault(ObjectPath path) {
    return path.getDatabaseName().equals(getDefaultDatabase());
  }

  private static boolean isPersisted(Map<String, String> options) {
    return GpuCacheFactory.IDENTIFIER.equals(options.get(FactoryUtil.CONNECTOR.key()));
  }

  private static Map<String, String> connected(ObjectPath path, Map<String, String> given) {
    Map<String, String> options = new HashMap<>(given);
    options.putIfAbsent(FactoryUtil.CONNECTOR.key(), GpuCacheFactory.IDENTIFIER);
    options.putIfAbsent(GpuCacheFactory.NAME.key(), path.getObjectName());
    return options;
  }
}
