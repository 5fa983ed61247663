import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.errors import FunctionError, SetupError, UsageError, WorkerError
from tests.embeddings.reference import families
from tests.sql import models
from tests.sql.helpers import matrix_of, model, not_routed, query, random_rows, vectors, view
from tests.support.flink import IS_FLINK_2_2

pytestmark = [pytest.mark.flink, pytest.mark.auto]

MODELS = "tests.sql.models"
LIMIT = "table.exec.async-ml-predict.max-concurrent-operations"


@pytest.fixture
def batch(environments):
    """Flink 2.2 has no ML_PREDICT in batch mode, so there the tests that take any mode stream."""
    return environments["streaming" if IS_FLINK_2_2 else "batch"]


@pytest.fixture
def either(either, environments):
    if IS_FLINK_2_2 and either is environments["batch"]:
        pytest.skip("Flink 2.2 has no ML_PREDICT in batch mode")
    return either


def predict(source, name, columns="v", config=""):
    return f"SELECT * FROM ML_PREDICT(TABLE {source}, MODEL {name}, DESCRIPTOR({columns}){config})"


def test_a_function_sees_large_batches_and_no_nulls(either):
    matrix = random_rows(9000, 8)
    names = [None if row == 7 else f"né{row}" for row in range(len(matrix))]
    source = view(either, v=vectors(matrix, null_at=[3]), name=names)
    name = model(
        either,
        "v ARRAY<FLOAT>, name STRING",
        "scaled ARRAY<FLOAT>, loud STRING, batch_rows INT",
        function=f"{MODELS}:describe",
        constants='{"factor": 3}',
    )

    text = predict(source, name, "v, name")
    result = query(either, text)

    assert f"GPU[{MODELS}:describe] on the ring" in gpu.explain(either.sql_query(text))
    complete = np.setdiff1d(np.arange(len(matrix)), [3, 7])
    assert result["id"].to_pylist() == list(range(len(matrix)))
    assert np.array_equal(matrix_of(result["scaled"].take(complete)), matrix[complete] * 3)
    assert result["loud"].take(complete).to_pylist() == [f"NÉ{row}" for row in complete]
    assert result.select(["scaled", "loud"]).take([3, 7]).to_pylist() == [{"scaled": None, "loud": None}] * 2
    assert max(result["batch_rows"].drop_null().to_pylist()) > 100


def test_vectors_outlive_their_batch_in_operators_that_hold_rows(either):
    matrix = random_rows(2000, 8)
    source = view(either, v=vectors(matrix), name=["a"] * len(matrix))
    outputs = "y ARRAY<FLOAT>, loud STRING, batch_rows INT"
    options = {"function": f"{MODELS}:describe", "constants": '{"factor": 2}', "batch_size": 16}
    name = model(either, "v ARRAY<FLOAT>, name STRING", outputs, **options)
    kept = f"(SELECT id, v, y FROM ({predict(source, name, 'v, name')}) WHERE VEC_COSINE(v, y) > 0)"

    result = query(either, f"SELECT l.id, l.y, r.v FROM {kept} l JOIN {kept} r ON l.id = 1999 - r.id")

    assert np.array_equal(matrix_of(result["y"]), matrix * 2)
    assert np.array_equal(matrix_of(result["v"]), matrix[::-1])


@pytest.mark.parametrize("where", ["call", "option"])
def test_a_limit_that_the_user_set_is_kept(make_env, where):
    t_env = make_env(1, streaming=IS_FLINK_2_2, config={LIMIT: 3} if where == "option" else {})
    name = model(t_env, "id BIGINT", "batch_rows INT", function=f"{MODELS}:batch_rows")
    config = ", MAP['max-concurrent-operations', '3']" if where == "call" else ""
    result = query(t_env, predict(view(t_env, x=range(40)), name, "id", config))
    assert len(result) == 40
    assert max(result["batch_rows"].to_pylist()) <= 3


def test_a_timeout_that_the_user_set_is_kept(batch):
    name = model(batch, "id BIGINT", "y BIGINT", function=f"{MODELS}:stalling", isolated="true")
    with pytest.raises(WorkerError, match="timeout of 200 ms"):
        query(batch, predict(view(batch, x=[1]), name, "id", ", MAP['timeout', '200 ms']"))


def test_columns_that_are_not_null_or_in_another_order_and_exact_batches(make_env):
    t_env = make_env(1, streaming=IS_FLINK_2_2)
    t_env.execute_sql(
        f"CREATE TEMPORARY VIEW fixed AS SELECT 'a' AS name, id, ARRAY[CAST(id AS FLOAT)] AS v "
        f"FROM {view(t_env, x=range(10))}"
    )
    outputs = "y ARRAY<FLOAT>, loud STRING, batch_rows INT"
    name = model(t_env, "v ARRAY<FLOAT>, name STRING", outputs, function=f"{MODELS}:describe")
    rows = query(t_env, predict("fixed", name, "v, name", ", MAP['batch-size', '4']")).to_pydict()
    assert (rows["y"], rows["loud"], rows["batch_rows"]) == (rows["v"], ["A"] * 10, [4] * 8 + [2] * 2)
    some = (
        f"SELECT id, name || loud AS text FROM ({predict('fixed', name, 'v, name')}) WHERE id < 2 OR v[1] > 8"
    )
    assert query(t_env, some).to_pydict() == {"id": [0, 1, 9], "text": ["aA"] * 3}
    with pytest.raises(UsageError, match="ML_PREDICT has no option 'batchsize'"):
        query(t_env, predict("fixed", name, "v, name", ", MAP['batchsize', '4']"))


def test_a_bad_row_gets_null_and_its_error(streaming):
    options = {"function": f"{MODELS}:parse", "on_error": "null", "error_column": "problem"}
    name = model(streaming, "text STRING", "problem STRING, n INT", **options)
    rows = query(streaming, predict(view(streaming, text=["1", "x", None, "4"]), name, "text")).to_pydict()
    assert rows["n"] == [1, None, None, 4]
    assert [problem and "ValueError: invalid literal" in problem for problem in rows["problem"]] == [
        None,
        True,
        None,
        None,
    ]


def test_sql_alone_declares_functions_and_calls_models_as_functions(make_env):
    t_env = make_env(1, streaming=True)
    for statement in [
        f"CREATE FUNCTION gpu.sys.hex AS '{MODELS}:parse' "
        "WITH ('returns' = 'INT', 'constants' = '{\"base\": 16}')",
        f"CREATE FUNCTION gpu.sys.negated AS '{MODELS}:negated' LANGUAGE PYTHON WITH ('returns' = 'INT')",
        f"""CREATE MODEL gpu.sys.described INPUT (v ARRAY<FLOAT>, name STRING)
            OUTPUT (y ARRAY<FLOAT>, loud STRING, batch_rows INT)
            WITH ('provider' = 'gpu', 'function' = '{MODELS}:describe', 'batch-size' = '1')""",
    ]:
        t_env.execute_sql(statement)
    described = "gpu.sys.described(ARRAY[id, 0.5], text)"
    text = f"""SELECT id, gpu.sys.hex(text) AS n, {described} AS d, gpu.sys.negated({described}) AS m
               FROM {view(t_env, text=["ff"])}"""
    assert query(t_env, text).to_pylist() == [
        {"id": 0, "n": 255, "d": {"y": [0, 0.5], "loud": "FF", "batch_rows": 1}, "m": -1}
    ]
    for definition, message in {
        "'a:b'": "needs the type of its result",
        "'a:b' WITH ('returns' = 'INT', 'devise' = 'cpu')": "no option 'devise'",
        "'a:b' WITH ('returns' = 'VECTOR')": "not a SQL type",
        "'a.b' WITH ('returns' = 'INT')": "package.module:name",
    }.items():
        with pytest.raises(UsageError, match=message):
            t_env.execute_sql(f"CREATE FUNCTION gpu.sys.wrong AS {definition}")


def test_in_batch_mode_a_model_runs_as_a_function_and_flink_2_2_says_so(make_env):
    t_env = make_env(1)
    t_env.execute_sql(
        f"""CREATE MODEL gpu.sys.parsed INPUT (text STRING) OUTPUT (n INT)
            WITH ('provider' = 'gpu', 'function' = '{MODELS}:parse')"""
    )
    source = view(t_env, text=["12"])
    assert query(t_env, f"SELECT id, gpu.sys.parsed(text) AS n FROM {source}")["n"].to_pylist() == [12]
    if IS_FLINK_2_2:
        with pytest.raises(UsageError, match=r"only in streaming mode.* call it as a function"):
            query(t_env, predict(source, "gpu.sys.parsed", "text"))
    else:
        assert query(t_env, predict(source, "gpu.sys.parsed", "text"))["n"].to_pylist() == [12]


def test_a_function_in_a_job_that_is_not_routed_is_an_error(tables_folder):
    t_env = not_routed(tables_folder)
    t_env.execute_sql("CREATE CATALOG gpu WITH ('type' = 'gpu')")
    t_env.execute_sql(f"CREATE FUNCTION gpu.sys.hex AS '{MODELS}:parse' WITH ('returns' = 'INT')")
    with pytest.raises(Exception, match=r"would change its values\. Call gpu\.attach.* = 'gpu-remote'"):
        list(t_env.execute_sql("SELECT gpu.sys.hex(x) FROM (VALUES ('1'), ('2')) t(x)").collect())


def test_a_text_encoder_gives_the_mean_of_its_tokens(batch, tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "fox"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = BertTokenizer.from_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    encoder = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=16, **sizes)).eval()
    for part in (tokenizer, encoder):
        part.save_pretrained(tmp_path)
    texts = ["red fox", None, "", "green " * 40]
    name = model(batch, "text STRING", "v ARRAY<FLOAT>", huggingface=tmp_path, device="cpu")

    found = query(batch, predict(view(batch, text=texts), name, "text"))["v"].to_pylist()

    assert found.pop(1) is texts.pop(1)
    for text, vector in zip(texts, found, strict=True):
        tokens = encoder(
            **tokenizer(text, truncation=True, max_length=16, return_tensors="pt")
        ).last_hidden_state
        np.testing.assert_allclose(vector, tokens[0].mean(dim=0).detach(), atol=1e-5)


def test_arguments_are_converted_to_the_declared_types(batch):
    source = view(batch, v=vectors(np.float32([[1, 2], [3, 4]])), n=pa.array([10, 20], pa.int32()))
    name = model(batch, "v ARRAY<DOUBLE>, n DOUBLE", "seen STRING, total DOUBLE", function=f"{MODELS}:dtypes")
    result = query(batch, predict(source, name, "v, n"))
    assert result["seen"].to_pylist() == ["float64 float64"] * 2
    assert result["total"].to_pylist() == [13, 27]


def test_wider_numbers_are_rounded_to_a_models_floats(batch):
    source = view(batch, v=pa.array([[0.5, 1 + 1e-12]]), n=[2**24 + 1])
    name = model(batch, "v ARRAY<FLOAT>, n FLOAT", "seen STRING, total DOUBLE", function=f"{MODELS}:dtypes")
    [row] = query(batch, predict(source, name, "v, n")).to_pylist()
    assert (row["seen"], row["total"], row["v"]) == ("float32 float32", 2**24 + 2, [0.5, 1 + 1e-12])


def test_a_class_is_built_once_in_the_worker_of_map_batches(make_env):
    t_env = make_env(streaming=IS_FLINK_2_2, config={"gpu.device": "cpu"})
    source = view(t_env, x=range(10))
    t_env.create_temporary_view(
        "mapped",
        gpu.map_batches(t_env.from_path(source), models.process_id, inputs=["id"], outputs={"own": "INT"}),
    )
    name = model(
        t_env, "id BIGINT", "built INT, pid INT", function=f"{MODELS}:Counting", constants='{"start": 10}'
    )
    result = query(t_env, predict("mapped", name, "id"))
    assert len(set(result["built"].to_pylist())) == 1
    assert result["built"][0].as_py() > 10
    assert len({*result["pid"].to_pylist(), *result["own"].to_pylist()}) == 1


@pytest.mark.parametrize(("keep", "instances"), [("false", 2), ("true", 1)])
def test_a_models_class_is_built_for_each_job_unless_it_is_kept(batch, keep, instances):
    options = {"function": f"{MODELS}:Counting", "constants": '{"start": 0}', "keep": keep}
    sql = predict(view(batch, x=[1]), model(batch, "id BIGINT", "built INT, pid INT", **options), "id")
    assert len({query(batch, sql)["built"][0].as_py() for _ in range(2)}) == instances


def test_a_slow_stream_is_answered_without_filling_a_batch(streaming):
    streaming.execute_sql(
        "CREATE TEMPORARY TABLE trickle (id BIGINT) WITH ('connector' = 'datagen', 'rows-per-second' = '2')"
    )
    name = model(streaming, "id BIGINT", "batch_rows INT", function=f"{MODELS}:batch_rows")
    with streaming.execute_sql(predict("trickle", name, "id")).collect() as rows:
        assert 1 <= next(rows)[1] < 100


def test_weights_are_read_again_when_their_file_changes(batch, device, tmp_path):
    matrix = random_rows(50, 6)
    name = model(batch, "v ARRAY<FLOAT>", "y ARRAY<FLOAT>", weights=tmp_path / "w.npy", device=device)
    table = batch.sql_query(predict(view(batch, v=vectors(matrix)), name))
    for seed in (1, 2):
        np.save(tmp_path / "w.npy", weights := random_rows(6, 3, seed))
        expected = matrix.astype(np.float64) @ weights
        np.testing.assert_allclose(gpu.to_numpy(table, "y", order_by="id"), expected, atol=1e-5)


def test_an_exported_program(streaming, device, tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    program = torch.export.export(
        network, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},)
    )
    torch.export.save(program, tmp_path / "net.pt2")
    matrix = random_rows(300, 4)
    name = model(streaming, "v ARRAY<FLOAT>", "y FLOAT", torch_export=tmp_path / "net.pt2", device=device)

    result = query(streaming, predict(view(streaming, v=vectors(matrix)), name))

    expected = network(torch.from_numpy(matrix)).detach().numpy()[:, 0]
    np.testing.assert_allclose(result["y"].to_numpy(), expected, atol=1e-3 if device == "cuda" else 1e-6)


def test_trained_embeddings_give_their_best_answers(streaming, tmp_path):
    edges = families(2, 4)[0]
    trained = gpu.embeddings.Model(trainer.train(edges, TrainingConfig(dim=8, epochs=1), torch.device("cpu")))
    trained.save(tmp_path)
    gpu.persist(gpu.from_arrow(streaming, edges), "known edges")
    source = view(streaming, r=["kin", "kin", None], t=["f0m1", "nobody", "f0m1"])
    columns = "relation STRING, tail STRING", "heads ARRAY<STRING>, scores ARRAY<FLOAT>"
    name = model(streaming, *columns, trained=tmp_path, k=3, known="known edges")

    result = query(streaming, predict(source, name, "r, t")).to_pydict()

    names, scores = zip(*trained.predict(relation="kin", tail="f0m1", k=3, known=[edges]), strict=True)
    assert result["heads"] == [list(names), [], []] and result["scores"][0] == pytest.approx(scores)
    scorer = model(streaming, "h STRING", "v ARRAY<FLOAT>", trained=tmp_path, k=3)
    with pytest.raises(UsageError, match="are for a graph's best answers"):
        query(streaming, predict(source, scorer, "t"))
    with pytest.raises(Exception, match="'refresh', which only goes with 'trained'"):
        query(
            streaming,
            predict(source, model(streaming, "h STRING", "y INT", function="a:b", refresh="1 s"), "t"),
        )


def test_trained_embeddings_give_null_for_unknown_names(batch, device, tmp_path):
    edges = families(2, 4)[0]
    trained = trainer.train(edges, TrainingConfig(model="distmult", dim=8, epochs=1), torch.device("cpu"))
    model_files.save(trained, tmp_path)
    triples = [edges[column].to_pylist()[:3] for column in ("head", "relation", "tail")]
    source = view(
        batch, h=[*triples[0], "nobody"], r=[*triples[1], triples[1][0]], t=[*triples[2], triples[2][0]]
    )
    scorer = model(batch, "h STRING, r STRING, t STRING", "score FLOAT", trained=tmp_path, device=device)
    lookup = model(batch, "h STRING", "v ARRAY<FLOAT>", trained=tmp_path, device=device)
    batch.execute_sql(f"CREATE TEMPORARY VIEW scored_{device} AS {predict(source, scorer, 'h, r, t')}")

    result = query(batch, predict(f"scored_{device}", lookup, "h"))

    rows = trained.entity_names.look_up(triples[0])
    np.testing.assert_allclose(result["score"][:3].to_numpy(), trained.score(*triples), atol=1e-5)
    assert np.array_equal(matrix_of(result["v"][:3]), trained.entities_ED[rows])
    assert result.select(["score", "v"]).to_pylist()[3] == {"score": None, "v": None}


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (f"{MODELS}:failing", {}, FunctionError, "raised KeyError: 'no such weight'(.|\n)*models.py"),
        (f"{MODELS}:exiting", {"isolated": "true"}, WorkerError, "exited with code 3"),
        ("no_such_module:f", {}, SetupError, "no module 'no_such_module'. Ship it with python.files"),
    ],
)
def test_failures_reach_the_client(batch, function, options, error, message):
    name = model(batch, "id BIGINT", "y INT", function=function, **options)
    with pytest.raises(error, match=message):
        query(batch, predict(view(batch, x=range(50)), name, "id"))


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        ("y INT", {}, "exactly one of the options"),
        ("y INT", {"function": "a:b", "weights": "w.npy"}, "exactly one of the options"),
        ("y INT", {"function": "no colon"}, "package.module:name"),
        ("y INT", {"function": "a:b", "library": "jax"}, "Unknown library 'jax'"),
        ("y INT", {"function": "a:b", "device": "gpu"}, "Unknown device 'gpu'"),
        ("y INT", {"function": "a:b", "constants": "[1]"}, "not a JSON object"),
        ("y INT", {"function": "a:b", "constants": "{"}, "not a JSON object"),
        ("y INT NOT NULL", {"function": "a:b"}, "Remove NOT NULL"),
        ("y INT", {"weights": "w.npy", "library": "torch"}, "only goes with 'function'"),
        ("y INT, z INT", {"weights": "w.npy"}, "one input vector and one output"),
        ("y INT", {"trained": " "}, "empty path"),
        ("y INT", {"huggingface": "a/b"}, "one STRING input and one ARRAY<FLOAT> output"),
        ("y INT", {"function": "a:b", "on_error": "skip"}, "Use 'raise' or 'null'"),
        ("y INT", {"function": "a:b", "on_error": "null", "error_column": "e"}, "Add it to the other OUTPUT"),
        ("y INT", {"function": "a:b", "batch_size": 0}, "at least 1"),
    ],
)
def test_bad_models_are_refused_before_a_job(batch, outputs, options, message):
    name = model(batch, "id BIGINT", outputs, **options)
    with pytest.raises(UsageError, match=message):
        batch.sql_query(predict(view(batch, x=[1]), name, "id"))
