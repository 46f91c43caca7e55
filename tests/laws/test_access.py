"""The six laws for the files that ship: an ONNX file, a function that gives scores, and one that gives labels."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import muonbench
from muonbench import Record
from muonbench.formats.manifest import MANIFEST, Manifest
from muonbench.reporting.leaderboard import boards
from tests.laws.features import Question, is_worst_case, size_of, threat_names
from tests.laws.world import run, verdict
from tests.toys import labelled, linear

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx2pytorch")

ACCESSES = ("onnx", "scores", "labels")
BLACK_BOXES = ACCESSES[1:]
QUERIES = 150
PREDICT = """
import numpy as np

def scores(images):
    return images.reshape(len(images), -1) @ np.array({weight}).T + np.array({bias})

def labels(images):
    return scores(images).argmax(1)
"""


def write_onnx(path, weight, bias):
    helper = onnx.helper
    nodes = [helper.make_node("Flatten", ["x"], ["f"]), helper.make_node("Gemm", ["f", "w", "b"], ["y"], transB=1)]
    images = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 1, 8, 8])
    scores = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 2])
    weights = [onnx.numpy_helper.from_array(weight, "w"), onnx.numpy_helper.from_array(bias, "b")]
    graph = helper.make_graph(nodes, "linear", [images], [scores], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


class Shipped:
    """The world's models, as their owners would ship them."""

    def __init__(self, world):
        self.world = world
        self.home = world.home / "shipped models"
        self.home.mkdir()
        self._records = {}
        for model in ("sturdy", "brittle"):
            weight, bias = (each.numpy() for each in torch.load(world.home / f"{model}.pt").values())
            write_onnx(self.home / f"{model}.onnx", weight, bias)
            (self.home / f"{model}.py").write_text(PREDICT.format(weight=weight.tolist(), bias=bias.tolist()))

    def source(self, model, access):
        return self.home / (f"{model}.onnx" if access == "onnx" else f"{model}.py:{access}")

    def attack(self, model, access, *flags, out, queries=QUERIES):
        budget = [] if access == "onnx" else ["--queries", queries]
        data = ["--dataset", self.world.home / "images.npz"]
        return self.world.attack(self.source(model, access), *data, *budget, *flags, out=out)

    def record(self, model, access, question=Question()):  # noqa: B008
        if (model, access, question) not in self._records:
            path = self.home / f"{len(self._records)}.json"
            result = self.attack(model, access, *question.attack_flags(self.world.twin_of(model)), out=path)
            assert result.exit_code == 0, result.output
            self._records[model, access, question] = path
        return self._records[model, access, question]


@pytest.fixture(scope="session")
def _shipped(_world):
    return Shipped(_world)


@pytest.fixture
def shipped(_shipped, world):
    return _shipped


def accepted(access):
    return [] if access == "onnx" else ["--accept", f"{access}-only"]


def _questions():
    options = ("radii", "average", "twin", "mask", "errors")
    others = [Question(options=frozenset({option})) for option in options]
    others += [Question(threat) for threat in threat_names() if is_worst_case(threat) and threat != "linf"]
    return [Question(), *(pytest.param(each, marks=pytest.mark.slow) for each in others)]


@pytest.mark.parametrize("question", _questions(), ids=str)
@pytest.mark.parametrize("access", ACCESSES)
def test_law_1_a_brittle_model_fails_or_the_question_is_refused(access, question, shipped):
    if access == "labels" and question.threat not in ("linf", "l2", "spatial"):
        result = shipped.attack("brittle", access, *question.attack_flags(None), out="r.json")
        assert result.exit_code == 2 and "there is no attack for" in result.stderr
        return
    sturdy, brittle = (shipped.record(model, access, question) for model in ("sturdy", "brittle"))
    assert [Record.load(path).score.share for path in (sturdy, brittle)] == [1, 0]
    assert verdict(sturdy, "--baseline", sturdy, *accepted(access)) == "pass"
    assert verdict(brittle, "--baseline", sturdy, *accepted(access)) == "fail"


def test_law_1_an_onnx_file_is_held_to_the_record_of_its_source(shipped, world):
    source = world.record("sturdy", Question())
    assert verdict(shipped.record("sturdy", "onnx"), "--baseline", source) == "pass"
    assert verdict(shipped.record("brittle", "onnx"), "--baseline", source, world=world) == "fail"


@pytest.mark.parametrize("access", BLACK_BOXES)
def test_law_2_less_access_or_fewer_queries_never_pass(access, shipped, world):
    record = shipped.record("sturdy", access)
    both = ["--accept", "scores-only,labels-only"]
    assert verdict(record, "--min", "linf=1") == "fail"
    assert verdict(record, "--min", "linf=1", *accepted(access)) == "pass"
    assert verdict(record, "--baseline", world.record("sturdy", Question()), *both) == "refused"
    assert (
        verdict(shipped.record("sturdy", "labels"), "--baseline", shipped.record("sturdy", "scores"), *both)
        == "refused"
    )

    shipped.attack("sturdy", access, *Question().attack_flags(None), queries=40, out="few.json")
    assert verdict("few.json", "--baseline", record, *both) == "refused"
    gate = ["--min", "linf=1", "--queries", QUERIES, *both]
    assert (verdict(record, *gate), verdict("few.json", *gate)) == ("pass", "refused")
    paths = ["few.json", record, shipped.record("brittle", access), world.record("sturdy", Question())]
    assert sorted(len(board.rows) for board in boards(map(Record.load, paths))) == [1, 1, 2]


MODEL = linear()
X, Y = labelled(MODEL, 12)


def box(rescore, access="scores"):
    def predict(images):
        scores = rescore(MODEL(torch.from_numpy(images)).detach())
        return (scores if access == "scores" else scores.argmax(1)).numpy()

    return muonbench.BlackBox(predict)


@pytest.mark.parametrize(
    "rescore",
    [lambda z: 1e4 * z, lambda z: 1e-6 * z, lambda z: z.softmax(1), lambda z: z.argsort(1).argsort(1), torch.sigmoid],
    ids=["large", "tiny", "softmax", "ranks", "sigmoid"],
)
def test_law_3_the_same_decisions_get_the_same_figure(rescore):
    plain, rescored = (
        muonbench.evaluate(box(each), X, Y, {"linf": 0.06}, queries=400) for each in (unchanged, rescore)
    )
    assert rescored.robust["linf"].sum() <= plain.robust["linf"].sum() + 1 and rescored.record.unreliable


def test_law_3_a_file_for_pixels_up_to_255_gets_its_sources_figure_or_is_refused(world):
    weight, bias = (each.numpy() for each in torch.load(world.home / "sturdy.pt").values())
    write_onnx("wide.onnx", weight / 255, bias)
    question = world.images, world.labels, {"linf": [0.05, 0.5]}
    with pytest.raises(muonbench.MuonbenchError, match="--std 1/255"):
        muonbench.evaluate("wide.onnx", *question)
    models = (
        muonbench.load_model("wide.onnx", std="1/255"),
        muonbench.load_model(world.home / "sturdy", trust_code=True),
    )
    stated, source = (muonbench.evaluate(model, *question).record for model in models)
    assert [entry.survived for entry in stated.outcomes] == [entry.survived for entry in source.outcomes]


def unchanged(logits):
    return logits


@pytest.mark.parametrize("access", BLACK_BOXES)
def test_law_4_a_helper_takes_no_query_from_the_search_and_company_changes_nothing(access):
    def robust(count=None, **helpers):
        ids = slice(count)
        return muonbench.evaluate(box(unchanged, access), X[ids], Y[ids], {"l2": 0.2}, queries=300, **helpers)

    alone = robust()
    helped = robust(surrogates=[linear(seed=1)])
    assert helped.record.outcomes[0].stages[0].forwards == alone.record.outcomes[0].stages[0].forwards
    for more in (helped, robust(gradients_from=MODEL)):
        assert not (more.robust["l2"] & ~alone.robust["l2"]).any()
    assert torch.equal(robust(6).robust["l2"], alone.robust["l2"][:6])


def test_law_4_full_contains_fast_on_an_onnx_file(shipped):
    fast, full = (Record.load(shipped.record("sturdy", "onnx", replace(Question(), suite=s))) for s in ("fast", "full"))
    assert fast.outcomes[0].stages[0].forwards == full.outcomes[0].stages[0].forwards
    assert not full.outcomes[0].survived & ~fast.outcomes[0].survived


@pytest.mark.parametrize("access", ACCESSES)
def test_law_5_what_the_import_knows_is_in_the_record(access, shipped, world):
    given = ["--dataset", world.home / "images.npz", "--eps", f"linf={size_of('linf')}", "--class-names", "0,1"]
    assert run("import", shipped.source("sturdy", access), *given, "--trust-code", "--out", "model").exit_code == 0
    path = Path("model", MANIFEST)
    Manifest.load(path).model_copy(update={"flags": ["untrained"], "warnings": ["A doubt."]}).save(path)
    budget = [] if access == "onnx" else ["--queries", QUERIES]
    assert run("attack", "model", "--trust-code", *budget, "--out", "r.json").exit_code == 0
    record = Record.load("r.json")
    assert set(record.flags) == {"untrained", *accepted(access)[1:]} and "A doubt." in record.warnings
    assert record.protocol.access == access.replace("onnx", "gradients") and record.data.class_names == ["0", "1"]


@pytest.mark.parametrize("access", ACCESSES)
def test_law_6_nothing_is_replaced_and_no_private_path_is_stored(access, shipped, world):
    before = {file: file.read_bytes() for file in shipped.home.glob("sturdy.*")}
    own_file = next(iter(before))
    shutil.copy(own_file, "mine.json")
    assert shipped.attack("sturdy", access, "--eps", "linf=0.01", "--overwrite", out="mine.json").exit_code == 2
    assert Path("mine.json").read_bytes() == before[own_file]
    text = shipped.record("sturdy", access).read_text("utf-8")
    assert str(world.home) not in text and "shipped models" not in text
    assert before == {file: file.read_bytes() for file in shipped.home.glob("sturdy.*")}
