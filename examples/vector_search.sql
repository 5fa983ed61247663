-- Embeds, persists and searches vectors in plain SQL. From the repository's root:
--   flink-gpu sql -f examples/vector_search.sql
LOAD MODULE gpu;
CREATE CATALOG gpu WITH ('type' = 'gpu');

SET 'sql-client.execution.result-mode' = 'tableau';
SET 'table.dml-sync' = 'true';
SET 'python.files' = 'examples/java/features.py';

-- 360 points of a circle around (5, 5).
CREATE TEMPORARY TABLE points (
  id BIGINT,
  point AS CAST(ARRAY[5 + COS(RADIANS(id)), 5 + SIN(RADIANS(id))] AS ARRAY<FLOAT>)
) WITH (
  'connector' = 'datagen', 'number-of-rows' = '360',
  'fields.id.kind' = 'sequence', 'fields.id.start' = '0', 'fields.id.end' = '359'
);

CREATE TEMPORARY MODEL standardize
INPUT (point ARRAY<FLOAT>) OUTPUT (embedding ARRAY<FLOAT>)
WITH ('provider' = 'gpu', 'function' = 'features:standardize', 'constants' = '{"center": 5}');

CREATE TEMPORARY TABLE directions (id BIGINT, embedding ARRAY<FLOAT>) WITH ('connector' = 'gpu-cache');

-- In streaming mode, since Flink 2.2 has ML_PREDICT only there.
SET 'execution.runtime-mode' = 'streaming';
INSERT OVERWRITE directions
SELECT id, embedding FROM ML_PREDICT(TABLE points, MODEL standardize, DESCRIPTOR(point));
SET 'execution.runtime-mode' = 'batch';

-- The three nearest to 0 and to 90 degrees.
CREATE FUNCTION gpu.sys.standardize AS 'features:standardize' LANGUAGE PYTHON
WITH ('returns' = 'ARRAY<FLOAT>', 'constants' = '{"center": 5}');

CREATE TEMPORARY VIEW queries AS
SELECT id AS query_id, gpu.sys.standardize(point) AS asked FROM points WHERE id IN (0, 90);

SELECT query_id, id AS neighbor, ROUND(score, 5) AS score
FROM queries, LATERAL TABLE(VECTOR_SEARCH(TABLE directions, DESCRIPTOR(embedding), asked, 3))
ORDER BY 1, 2;

-- The directions cancel out, and each coordinate has half of their squared lengths.
SELECT ROUND(VEC_NORM(VEC_AVG(embedding)), 3) AS drift, ROUND(GPU_GRAM(embedding)[1][1], 3) AS energy
FROM directions;
