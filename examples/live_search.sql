-- Answers a question over documents that keep arriving and changing. With a cluster of two slots running:
--   mkdir -p /tmp/live-search; flink-gpu sql --cluster 127.0.0.1:8081 -f examples/live_search.sql
-- Then add or change documents from another terminal, each time in a new file, and watch the answers:
--   echo '{"id": 1, "tenant": "bakery", "text": "Bake the loaf for 40 minutes."}' > /tmp/1.json
--   mv /tmp/1.json /tmp/live-search/
-- The TaskManagers need flink-gpu[huggingface]. The INSERT is not waited for, and runs on until `flink cancel` ends it.
LOAD MODULE gpu;
CREATE CATALOG gpu WITH ('type' = 'gpu');

SET 'execution.checkpointing.interval' = '1 s';
SET 'parallelism.default' = '1';
SET 'sql-client.execution.result-mode' = 'tableau';
SET 'table.dml-sync' = 'false';

CREATE MODEL gpu.sys.embed INPUT (text STRING) OUTPUT (v ARRAY<FLOAT>)
WITH ('provider' = 'gpu', 'huggingface' = 'sentence-transformers/all-MiniLM-L6-v2');

CREATE TEMPORARY TABLE documents (id BIGINT, tenant STRING, text STRING) WITH (
  'connector' = 'filesystem', 'path' = '/tmp/live-search', 'format' = 'json', 'source.monitor-interval' = '200 ms'
);

CREATE TABLE IF NOT EXISTS gpu.sys.chunks (
  id BIGINT PRIMARY KEY NOT ENFORCED, tenant STRING, text STRING, embedding ARRAY<FLOAT>
);

INSERT INTO gpu.sys.chunks SELECT id, tenant, text, gpu.sys.embed(text) FROM documents;

CREATE TEMPORARY TABLE questions (n TINYINT, asker AS IF(n < 0, 'bakery', 'garage'), question AS 'How long do I bake?')
WITH ('connector' = 'datagen', 'rows-per-second' = '4');

-- Each asker only finds its own documents.
CREATE TEMPORARY VIEW asked AS
SELECT asker, VEC_MATCH(gpu.sys.embed(question), 'tenant', asker) AS probe FROM questions;

SELECT asker, text
FROM asked, LATERAL TABLE(VECTOR_SEARCH(TABLE gpu.sys.chunks, DESCRIPTOR(embedding), probe, 1, MAP['refresh', '500 ms']));
