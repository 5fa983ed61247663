-- From a file of edges to trained embeddings to each animal's nearest neighbours, in SQL alone.
-- From the repository's root:  flink-gpu sql -f examples/graph_embeddings.sql
-- On a cluster, make the file's path absolute: the TaskManagers read it.
LOAD MODULE gpu;
CREATE CATALOG gpu WITH ('type' = 'gpu');

SET 'execution.runtime-mode' = 'batch';
SET 'sql-client.execution.result-mode' = 'tableau';
SET 'table.dml-sync' = 'true';

CREATE TEMPORARY TABLE facts (head STRING, relation STRING, tail STRING)
WITH ('connector' = 'filesystem', 'path' = 'examples/animals.csv', 'format' = 'csv');

CREATE OR REPLACE TABLE gpu.sys.animal_facts AS SELECT * FROM facts;

-- The model goes into a folder, and its entities' vectors into a persisted table as well.
CALL gpu.sys.train_embeddings('animal_facts', 'animal-model', 'dim=32', 'epochs=30', 'entities=animal_vectors');

CREATE MODEL gpu.sys.vector_of INPUT (entity STRING) OUTPUT (asked ARRAY<FLOAT>)
WITH ('provider' = 'gpu', 'trained' = 'animal-model');

CREATE TEMPORARY VIEW queries AS
SELECT animal, gpu.sys.vector_of(animal) AS asked FROM (VALUES ('wolf'), ('eagle'), ('trout')) AS names (animal);

SELECT animal, id AS neighbor, ROUND(score, 2) AS cosine
FROM queries, LATERAL TABLE(VECTOR_SEARCH(TABLE gpu.sys.animal_vectors, DESCRIPTOR(vector), asked, 3));
