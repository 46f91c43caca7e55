"""ONNX files as sources: onnxruntime gives every verdict, whatever the file's form."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import muonbench
from muonbench import MuonbenchError, Record
from muonbench.models.onnx.twin import proved_twin
from tests.toys import RADII, exactly_robust, labelled, linear, seeded

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx2pytorch")

from benchmarks.onnx_files import INT8_FORMS, quantised  # noqa: E402

SHAPE = (3, 5, 6)
MODEL = linear(shape=SHAPE)
X, Y = labelled(MODEL, shape=SHAPE)
X = (255 * X).round() / 255
Y = MODEL(X).argmax(1)
RADIUS = 7 / 255
EXACT = exactly_robust(MODEL, X, Y, "linf", RADIUS)


def save(path, nodes, weights, input_type, sides, outputs=("scores",), opset=17, **options):
    helper = onnx.helper
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("pixels", helper.np_dtype_to_tensor_dtype(np.dtype(input_type)), sides)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path, **options)
    return str(path)


def linear_file(path="m.onnx", batch="n", last=False, dtype="float32", scale=1, shift=0, end=None, gain=1, **options):
    """`MODEL`, for inputs that are its pixels times `scale`, less `shift`."""
    weight, bias = (gain * each.detach().numpy() for each in MODEL[1].parameters())
    weight = weight.reshape(-1, *SHAPE) / scale
    weight = (weight.transpose(0, 2, 3, 1) if last else weight).reshape(len(bias), -1)
    weights = {"weight": weight, "bias": bias + shift * weight.sum(1)}
    weights["shape"] = np.array([batch, -1] if isinstance(batch, int) else [-1, weight.shape[1]])
    node = onnx.helper.make_node
    nodes = [
        node("Cast", ["pixels"], ["floats"], to=onnx.TensorProto.FLOAT),
        node("Reshape", ["floats", "shape"], ["flat"]),
        node("Gemm", ["flat", "weight", "bias"], ["logits"], transB=1),
        node(end or "Identity", ["logits"], ["scores"]),
    ]
    sides = options.pop("sides", [*SHAPE[1:], SHAPE[0]] if last else SHAPE)
    return save(path, nodes, weights, dtype, [batch, *sides], **options)


SECOND_FILE = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
FORMS = {
    "plain": ({}, {}),
    "a batch of 1": ({"batch": 1}, {}),
    "a batch of 7": ({"batch": 7}, {}),
    "channels last": ({"last": True}, {}),
    "0 to 255": ({"scale": 255}, {"std": "1/255"}),
    "uint8": ({"scale": 255, "dtype": "uint8", "last": True}, {}),
    "int8": ({"scale": 255, "shift": 128, "dtype": "int8"}, {"mean": "128/255", "std": "1/255"}),
    "double": ({"dtype": "float64"}, {}),
    "a softmax": ({"end": "Softmax"}, {}),
    "a saturated softmax": ({"end": "Softmax", "gain": 500}, {}),
    "a second file": (SECOND_FILE, {}),
    "rows": ({"sides": [90], "last": True}, {"arch_opt": "layout=nhwc", "image_size": "5x6"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_linear_model_gets_its_exact_figure(form):
    written, options = FORMS[form]
    path = linear_file(**written)
    result = muonbench.evaluate(muonbench.load_model(path, **options) if options else path, X, Y, {"linf": RADIUS})
    assert 0 < EXACT.sum() < len(X) and torch.equal(result.robust["linf"], EXACT)
    assert result.record.flags == [] and result.record.protocol.access == "gradients"


def test_a_folder_needs_neither_trust_nor_the_original_files(cli, refused):
    Path("given").mkdir()
    np.savez("images.npz", x=X.numpy(), y=Y.numpy())
    cli("import", linear_file("given/m.onnx", batch=1, **SECOND_FILE), "--dataset", "images.npz", "--out", "model")
    shutil.rmtree("given")
    cli("attack", "model", "--eps", "linf=7/255", "--certify", "--out", "r.json")
    record = Record.load("r.json")
    assert record.outcomes[0].survived.bit_count() == EXACT.sum()
    assert not record.certified  # A proof about the twin would be none about the file.
    refused("can only be measured", "export", "model", "--out", "again.pt2")
    refused("can only be measured", "inspect", "model")
    recipe = ["--dataset", "images.npz", "--optimizer", "sgd", "--norms", "none"]
    refused("can only be measured", "train", "--init", "model", *recipe)
    Path("model/code/weights.bin").write_bytes(b"\0" * 2000)
    refused("damaged or was replaced", "attack", "model", "--eps", "linf=7/255")


def test_other_weights_in_the_second_file_make_another_model(cli, refused):
    np.savez("images.npz", x=X.numpy(), y=Y.numpy())
    words = ["attack", linear_file(**SECOND_FILE), "--dataset", "images.npz", "--eps", "linf=0.01", "--out", "r.json"]
    cli(*words)
    assert "already done" in cli(*words).stderr
    weights = np.fromfile("weights.bin", np.float32)
    weights[0] += 1e-5
    weights.tofile("weights.bin")
    refused("differs in its model", *words)


def network():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(48, 4)).eval()


def convolutional_file(folder):
    model = seeded(network)
    with torch.no_grad():
        model[-1].weight *= 30
        model[-1].bias -= model(X).mean(0)
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    node = onnx.helper.make_node
    nodes = [
        node("Conv", ["pixels", "0.weight", "0.bias"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "3.weight", "3.bias"], ["d"]),
        node("Relu", ["d"], ["e"]),
        node("Flatten", ["e"], ["f"]),
        node("Gemm", ["f", "6.weight", "6.bias"], ["logits"], transB=1),
        node("Softmax", ["logits"], ["scores"]),
    ]
    return model, Path(save(folder / "net.onnx", nodes, weights, "float32", ["n", *SHAPE]))


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    return convolutional_file(tmp_path_factory.mktemp("onnx"))


@pytest.mark.parametrize("form", INT8_FORMS)
def test_int8_is_judged_by_the_file_and_leaves_no_more_than_the_counterexamples_of_its_source(form, float_file):
    source, path = float_file
    path = quantised(path, form, X)
    session = onnxruntime.InferenceSession(path)

    def right(images):
        return torch.tensor([session.run(None, {"pixels": each[None].numpy()})[0].argmax() for each in images]) == y

    y = source(X).argmax(1)
    threats = {"linf": 0.02, "l2": 0.15}
    original = muonbench.evaluate(source, X, y, threats)
    result = muonbench.evaluate(str(path), X, y, threats)
    assert result.record.flags == [] and result.record.protocol.access == "gradients"
    for norm in threats:
        assert result.robust[norm].any() and torch.equal(result.robust[norm], right(result.adversarial[norm]))
        assert result.robust[norm].sum() <= (right(X) & right(original.adversarial[norm])).sum()


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_a_batch_norm_that_was_not_fused_and_reshaped_weights_keep_the_gradients(opset):
    """A DenseNet or a pre-activation ResNet has the first, and a file that was converted from Caffe has both."""
    node = onnx.helper.make_node
    weight, bias = (each.detach().numpy() for each in MODEL[1].parameters())
    weights = {"weight": weight, "bias": bias, "axes": np.array([1, 2])}
    weights |= {
        name: np.full(3, value, np.float32) for name, value in (("zero", 0), ("one", 1), ("two", 2), ("four", 4))
    }
    is_recent = opset >= 14
    nodes = [
        node("BatchNormalization", ["pixels", "one", "zero", "zero", "four"], ["halved"], epsilon=1e-12),
        node("Unsqueeze", ["two", "axes"], ["gain"])
        if is_recent
        else node("Unsqueeze", ["two"], ["gain"], axes=[1, 2]),
        node("Mul", ["halved", "gain"], ["again"]),
        node("Flatten", ["again"], ["flat"]),
        node("Gemm", ["flat", "weight", "bias"], ["scores"], transB=1),
    ]
    if is_recent:
        nodes[0].attribute.append(onnx.helper.make_attribute("training_mode", 0))
    result = muonbench.evaluate(
        save("m.onnx", nodes, weights, "float32", [1, *SHAPE], opset=opset), X, Y, {"linf": RADIUS}
    )
    assert result.record.protocol.access == "gradients" and torch.equal(result.robust["linf"], EXACT)


def test_a_file_that_rounding_takes_far_from_its_twin_is_flagged():
    """Its input has only three levels."""
    model = muonbench.load_model(linear_file(scale=2, dtype="uint8"), std="1/2")
    x = 0.3 + 0.5 * X[:16]
    record = muonbench.evaluate(model, x, model(x).argmax(1), {"linf": 1e-4}, attacks=["pgd:steps=1"]).record
    assert "gradients" in record.flags and record.protocol.access == "gradients"


def test_a_graph_for_one_image_gets_a_twin_for_any_batch():
    model = muonbench.load_model(linear_file(batch=1))
    assert proved_twin(model, model.network, X).model.network.convention.largest_batch is None


def test_a_change_that_rounding_would_erase_is_gathered_in_fewer_pixels():
    """In L2, the best change of the float model is under half a level in every pixel."""
    weight, bias = (each.detach() for each in MODEL[1].parameters())
    radius = 1.01 / 255
    images = X.clamp(0.1, 0.9).mul(255).round() / 255
    logits = MODEL(images[:1]).detach()[0]
    label, rival = logits.topk(2).indices
    slope = (weight[rival] - weight[label]).abs().max() / 255
    path = linear_file(scale=255, dtype="uint8")
    model = onnx.load(path)
    shifted = bias.clone()
    shifted[rival] += logits[label] - logits[rival] - slope / 2
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(shifted.numpy(), "bias"))
    onnx.save(model, path)
    result = muonbench.evaluate(path, images[:1], label[None], {"l2": radius})
    assert result.clean_accuracy == 1 and result.robust_accuracy["l2"] == 0


@pytest.mark.parametrize("fault", ["raises", "computes something else"])
def test_a_graph_without_a_true_twin_is_attacked_by_its_scores(fault, monkeypatch):
    def convert(*args, **options):
        if fault == "raises":
            raise NotImplementedError("no such operation")
        return linear(shape=SHAPE, seed=1)

    monkeypatch.setattr("onnx2pytorch.ConvertModel", convert)
    result = muonbench.evaluate(linear_file(), X[:8], Y[:8], {"linf": RADIUS}, queries=400)
    record = result.record
    assert (record.protocol.access, record.protocol.queries, record.flags) == ("scores", 400, ["scores-only"])
    assert any("could not be converted" in note for note in record.notes)
    assert torch.equal(result.robust["linf"], EXACT[:8])


def test_a_file_serves_as_a_surrogate_and_as_a_twin():
    box = muonbench.BlackBox(lambda x: MODEL(torch.from_numpy(x)).argmax(1).numpy())
    for helper in ({"surrogates": [linear_file()]}, {"gradients_from": linear_file()}):
        result = muonbench.evaluate(box, X, Y, {"linf": RADIUS}, queries=30, **helper)
        assert EXACT.sum() <= result.robust["linf"].sum() <= EXACT.sum() + ("surrogates" in helper)


def moved_weights(location):
    model = onnx.load(linear_file("inner/m.onnx", **SECOND_FILE), load_external_data=False)
    shutil.move("inner/weights.bin", "weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    return "inner/m.onnx"


def linked_weights():
    path = moved_weights("weights.bin")
    Path("inner/weights.bin").symlink_to(Path("weights.bin").resolve())
    return path


def cut(path, name=None):
    file = Path(name or path)
    file.write_bytes(file.read_bytes()[:900])
    return path


def written(content):
    Path("m.onnx").write_bytes(content)
    return "m.onnx"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cut(linear_file()), "is damaged"),
        (lambda: written(b""), "is damaged"),
        (lambda: written(b"version https://git-lfs.github.com/spec/v1\n"), "not an ONNX file"),
        (lambda: cut(linear_file(**SECOND_FILE), "weights.bin"), "cut short"),
        (lambda: moved_weights("weights.bin"), "missing from its folder"),
        (lambda: moved_weights("../weights.bin"), "outside its folder"),
        (lambda: moved_weights(str(Path("weights.bin").resolve())), "outside its folder"),
        (linked_weights, "outside its folder"),
        (lambda: linear_file(end="NoSuchOperation"), "needs more than this onnxruntime"),
        (lambda: linear_file(sides=[3, 10, 3]), "--arch-opt layout=nchw"),
        (lambda: linear_file(dtype="int8"), "--mean 128/255"),
        (lambda: linear_file(outputs=("scores", "flat")), "--arch-opt output=NAME"),
    ],
)
def test_a_file_that_is_damaged_or_has_two_readings_is_refused(make, cause, refused):
    Path("inner").mkdir()
    refused(cause, "import", make(), "--out", "model")
    assert not Path("model").exists()


def test_an_output_can_be_chosen():
    model = muonbench.load_model(linear_file(outputs=("flat", "scores")), arch_opt="output=scores")
    assert torch.allclose(model(X), MODEL(X), atol=1e-4)


@pytest.mark.parametrize(
    ("written", "flags"),
    [({"scale": 255}, "--mean 0 --std 1/255"), ({"scale": 2, "shift": 1}, "--mean 0.5 --std 0.5")],
)
def test_another_range_of_pixels_is_asked_for_and_not_guessed(written, flags, cli, refused):
    path = linear_file(gain=20, **written)
    with pytest.raises(MuonbenchError, match=flags):
        muonbench.evaluate(path, X, Y, {"linf": RADIUS})
    np.savez("images.npz", x=X.numpy(), y=Y.numpy())
    refused(flags, "import", path, "--dataset", "images.npz", "--out", "model")
    cli("import", path, "--out", "unmeasured")
    refused(flags, "attack", "unmeasured", "--dataset", "images.npz", "--eps", "linf=7/255")
    cli("import", path, "--dataset", "images.npz", "--std", 1, "--out", "as told")


def test_another_range_is_found_even_if_the_accuracy_in_0_to_1_is_high():
    """In [0,1] the model gets over 90% right, and the radius would count for half."""
    path = linear_file(scale=2, shift=1)
    x, y = labelled(MODEL, 400, SHAPE)
    is_right = muonbench.load_model(path)(x).argmax(1) == y
    kept = is_right | ((~is_right).cumsum(0) <= 3)
    assert is_right[kept].float().mean() > 0.9
    with pytest.raises(MuonbenchError, match="--std 0.5"):
        muonbench.evaluate(path, x[kept], y[kept], {"linf": RADIUS})


def test_a_record_says_that_the_range_of_pixels_was_not_given():
    for options, is_said in (({}, True), ({"std": 1}, False)):
        record = muonbench.evaluate(muonbench.load_model(linear_file(), **options), X[:4], Y[:4], {"linf": 0}).record
        assert any("does not say what pixels" in note for note in record.notes) == is_said


def test_a_budget_is_refused_for_a_file_with_gradients():
    with pytest.raises(MuonbenchError, match="budget for a black box"):
        muonbench.evaluate(linear_file(), X, Y, RADII, queries=100)


def test_an_export_is_checked_against_its_source_in_two_commands(cli, toy_run):
    pytest.importorskip("onnxscript")
    cli("export", toy_run.best, "--out", "m.onnx")
    cli("attack", toy_run.best, "--norms", "linf,l2", "--out", "source.json")
    cli("attack", "m.onnx", "--norms", "linf,l2", "--save-adversarial", "--out", "file.json")
    cli("check", "file.json", "--baseline", "source.json", "--max-drop", 0)
    source, file = (Record.load(name) for name in ("source.json", "file.json"))
    assert file.masks == source.masks and file.cost.forwards <= 1.5 * source.cost.forwards
    assert file.training == source.training and file.model.radii == source.model.radii
    cli("verify", "file.json")
    cli("show", "file.json", "--limit", 1, "--out", "page")
