import dataclasses
import shutil

import pyarrow as pa
import pyarrow.csv
import pytest
import torch

from flink_gpu.compute.embeddings import model_files, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.judging import evaluate
from flink_gpu.compute.embeddings.predicting import predict
from flink_gpu.errors import DataError, NumericalError, OutOfMemoryError, StorageError, UsageError
from tests.embeddings.reference import edge_table, families
from tests.support.requests import take_request

TRAIN, TEST = families()


class Bilinear(torch.nn.Module):
    relation_dim = 4

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Bilinear(16, 4, 16)
        self.dropout = torch.nn.Dropout(0.1)

    def forward(self, head, relation):
        return self.dropout(self.mix(head, relation))


class Interrupted(Exception):
    pass


def train(edges=TRAIN, device="cpu", **arguments):
    names = {setting.name for setting in dataclasses.fields(TrainingConfig)}
    settings = {"dim": 16, "epochs": 4} | {name: arguments.pop(name) for name in names & arguments.keys()}
    return trainer.train(
        edges, TrainingConfig(**settings), torch.device(device), take_request(arguments), **arguments
    )


def interrupt_after(epoch):
    def emit(event):
        if event.get("epoch") == epoch:
            raise Interrupted

    return emit


def assert_same(model, other):
    assert torch.equal(model.entities_ED, other.entities_ED)
    assert torch.equal(model.relations_RD, other.relations_RD)
    assert [(epoch.loss, epoch.mrr) for epoch in model.history] == [(e.loss, e.mrr) for e in other.history]


@pytest.mark.real_card
def test_defaults_suit_umls(data, device):
    train_edges, valid, test = (
        pyarrow.csv.read_csv(
            data / "umls" / f"{split}.tsv",
            pyarrow.csv.ReadOptions(column_names=["head", "relation", "tail"]),
            pyarrow.csv.ParseOptions(delimiter="\t"),
        )
        for split in ("train", "valid", "test")
    )
    model = trainer.train(train_edges, TrainingConfig(), torch.device(device))
    if device == "cuda" or shutil.which("cc"):
        assert model.run["step_path"] == "fused kernels" + ("" if device == "cpu" else " in a CUDA graph")
    assert evaluate(model.to(torch.device(device)), test, [train_edges, valid]).mrr > 0.93


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": model} for model in BUILT_IN),
        *({"loss": loss} for loss in ("margin", "logistic", "self_adversarial")),
        *({"optimizer": rule} for rule in ("rowwise_adagrad", "adam", "sgd")),
        *({"sampler": sampler, "negatives": 8, "chunks": 2} for sampler in ("uniform", "degree", "batch")),
        {"model": "rotate", "loss": "self_adversarial"},
        {"relation_loss": 0.5},
    ],
    ids=str,
)
def test_every_choice_learns(device, settings):
    model = train(device=device, epochs=20, **settings)
    assert model.history[-1].loss < model.history[0].loss
    # Chance is about 0.1.
    assert evaluate(model, TEST, [TRAIN]).mrr > 0.4


def test_a_module_is_trained_stored_and_left_untouched(device, tmp_path):
    torch.manual_seed(0)
    module = Bilinear()
    before = module.mix.weight.detach().clone()
    model = train(device=device, model="custom", module=module, epochs=20, output=tmp_path)
    assert torch.equal(module.mix.weight, before) and not torch.equal(model.module.mix.weight, before)
    metrics = evaluate(model, TEST, [TRAIN])
    assert metrics.mrr > 0.4
    assert evaluate(model_files.load(tmp_path, Bilinear()), TEST, [TRAIN]) == metrics
    with pytest.raises(UsageError, match="decoder=MyDecoder"):
        evaluate(model_files.load(tmp_path), TEST)


def test_the_seed_decides_and_the_order_of_rows_does_not():
    model = train(negatives=8)
    assert_same(model, train(TRAIN.take(list(reversed(range(len(TRAIN))))), negatives=8))
    assert not torch.equal(model.entities_ED, train(negatives=8, seed=1).entities_ED)


def test_weights_set_the_odds_of_rival_edges(device):
    rows = [(f"h{at}", "r", tail) for at in range(8) for tail in ("often", "seldom", "never")]
    # At the default rate the odds swing about their limit, and rounding decides where they stop.
    settings = {"epochs": 150, "learning_rate": 0.04, "n3": 0.0, "model": "distmult"}
    model = train(edge_table(rows, weight=[8, 2, 0] * 8), device, **settings)
    often, seldom, never = model.score(["h0"] * 3, ["r"] * 3, ["often", "seldom", "never"])
    assert (often - seldom).exp().item() == pytest.approx(4, rel=0.05) and never < seldom - 2


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "adam", "sgd"])
@pytest.mark.parametrize("validation", [None, TEST], ids=["alone", "validated"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, optimizer, validation):
    run = {"optimizer": optimizer, "negatives": 8, "validation": validation}
    with pytest.raises(Interrupted):
        train(**run, output=tmp_path, checkpoint_every=2, emit=interrupt_after(3))
    events = []
    resumed = train(**run, output=tmp_path, resume=True, emit=events.append)
    assert [event["epoch"] for event in events if event.get("epoch")] == [3, 4]
    assert_same(resumed, train(**run))
    assert_same(resumed, model_files.load(tmp_path))


def test_a_finished_run_with_dropout_can_be_extended(tmp_path):
    run = {"model": "custom", "module": Bilinear()}
    train(**run, epochs=2, output=tmp_path, resume=True)
    assert_same(train(**run, output=tmp_path, resume=True), train(**run))


def test_early_stopping_keeps_the_best_epoch_across_a_resume(tmp_path):
    # These edges are false, so learning makes their ranks worse.
    wrong = edge_table([(f"f0m{at}", "kin", f"house{at}") for at in range(1, 6)])
    run = {"validation": wrong, "patience": 3, "epochs": 50}
    model = train(**run)
    best = max(model.history, key=lambda epoch: epoch.mrr)
    assert len(model.history) == best.epoch + 3 < 50 and model.run["kept_epoch"] == best.epoch
    assert evaluate(model, wrong, [TRAIN]).mrr == pytest.approx(best.mrr)
    with pytest.raises(Interrupted):
        train(**run, output=tmp_path, checkpoint_every=1, emit=interrupt_after(best.epoch + 1))
    assert_same(train(**run, output=tmp_path, resume=True), model)


def test_known_edges_filter_validation_and_are_not_learnt():
    validation = TEST.slice(0, 15)
    others = edge_table(
        [
            (head, "kin", tail)
            for head in TRAIN["head"].unique().to_pylist()
            for tail in TEST["head"].to_pylist()
        ]
    )
    plain, filtered = (train(validation=validation, known=known, epochs=1) for known in ([], [others]))
    assert torch.equal(plain.entities_ED, filtered.entities_ED)
    assert filtered.history[0].mrr == pytest.approx(evaluate(plain, validation, [TRAIN, others]).mrr)
    assert filtered.history[0].mrr > plain.history[0].mrr


def test_resuming_refuses_other_data_or_settings_and_loses_nothing(tmp_path):
    with pytest.raises(Interrupted):
        train(output=tmp_path, checkpoint_every=1, emit=interrupt_after(2))
    with pytest.raises(DataError, match=r"edges have changed.*warm_start"):
        train(TRAIN.slice(1), output=tmp_path, resume=True)
    with pytest.raises(DataError, match="edges have changed"):
        train(validation=TEST, output=tmp_path, resume=True)
    with pytest.raises(UsageError, match="dim was 16 and is now 8"):
        train(dim=8, output=tmp_path, resume=True)
    with pytest.raises(UsageError, match="beyond epochs=1"):
        train(epochs=1, output=tmp_path, resume=True)
    with pytest.raises(UsageError, match="unfinished run, at epoch 2"):
        train(output=tmp_path)
    assert_same(train(output=tmp_path, resume=True), train())


def test_warm_start_matches_vectors_by_name(tmp_path):
    old = train(output=tmp_path)
    grown = pa.concat_tables([TRAIN, edge_table([("a first name", "a first relation", "f0m0")])])
    new = train(grown, warm_start=tmp_path, epochs=1, learning_rate=1e-9)
    torch.testing.assert_close(new.entities_ED[1:], old.entities_ED)
    torch.testing.assert_close(new.relations_RD[[1, 2, 4, 5]], old.relations_RD)
    with pytest.raises(UsageError, match="same model and dim"):
        train(warm_start=tmp_path, dim=8)


def test_a_diverging_run_stops_with_advice_and_spares_the_stored_model(device, tmp_path):
    model = train(output=tmp_path)
    with pytest.raises(NumericalError, match=r"in epoch 1\. Lower learning_rate from 1e\+06"):
        train(device=device, optimizer="sgd", learning_rate=1e6, output=tmp_path)
    assert_same(model_files.load(tmp_path), model)


@pytest.mark.parametrize(
    "settings", [{}, {"sampler": "batch", "negatives": 1, "chunks": 3, "loss": "margin"}]
)
def test_one_edge_with_integer_ids_and_no_relation(device, settings):
    model = train(pa.table({"head": [101], "tail": [124836179]}), device, **settings)
    assert {name for name, _ in predict(model, "101", None, None, 5)} == {"124836179"}


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (TRAIN.slice(0, 0), "no edges"),
        (edge_table([("a", "r", "a")]), "only one entity"),
        (edge_table([("a", "r", "b"), ("a", None, "b")]), "'relation' is NULL in 1 edges"),
        *((edge_table([("a", "r", "b")] * 2, weight=[1, w]), "in 1 edges") for w in (-1, None, float("nan"))),
        (edge_table([("a", "r", "b")], weight=[0]), "0 in every edge"),
    ],
)
def test_bad_edges(edges, message):
    with pytest.raises(DataError, match=message):
        train(edges)


def test_requests_that_cannot_work_are_refused_before_training(tmp_path):
    with pytest.raises(DataError, match="None of the 1 edges"):
        train(validation=edge_table([("x", "kin", "y")]))
    with pytest.raises(OutOfMemoryError, match="TiB"):
        train(dim=10**12)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write"):
        train(output=tmp_path / "file", emit=interrupt_after(1))
