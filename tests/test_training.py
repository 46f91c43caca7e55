"""What a run does, what it stores, and what it refuses."""

import gc
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pyautoattack.autopgd_base import APGDAttack

from muonbench import Threat, evaluate, load_model
from muonbench.data.npz import read_npz
from muonbench.norms.base import get_norm
from muonbench.runtime.device import Runtime
from muonbench.specs.manifest import Manifest
from muonbench.specs.recipe import recipe_names
from muonbench.training.adversary import Adversary
from muonbench.training.learner import Learner
from muonbench.training.plan import complete_recipe, make_plan
from muonbench.training.run import resolve_recipe
from muonbench.training.sampler import NormSampler
from muonbench.training.validation import validate
from tests.toys import THREATS, TINY, TINY_FLAGS, Wrapped, contents, image_folder, weights

CPU = Runtime(torch.device("cpu"))


@pytest.fixture
def words(toy_data):
    return ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "1"]


@pytest.fixture
def plan(toy_data):
    return lambda **options: make_plan(resolve_recipe(None, TINY | {"dataset": toy_data} | options))


@pytest.fixture
def test_images(toy_data):
    images = read_npz(toy_data, "test").images
    return images.take(torch.arange(48)), images.labels


def step(learner, own, number=0):
    ids = torch.arange(32)
    return learner.step(number, own.training.take(ids), own.training.labels[ids], [0])


def test_train_attack_and_report_need_no_paths(words, cli):
    trained = cli(*words)
    assert "muon/hidden" in trained.stderr and "ETA" in trained.stderr
    assert trained.stdout.strip() == "checkpoints/blobs-small-cnn-muon-linf+l1-s0"
    cli("attack", trained.stdout.strip(), "--samples", "12")
    table = cli("report").stdout
    assert "s0 (best)" in table and "s0 (last)" in table and "L∞ 0.08, L2 0.45, L1 1.8" in table


def test_the_manifest_holds_the_whole_recipe_and_best_is_chosen_on_validation(toy_run):
    best, last = (Manifest.load(folder / "manifest.json") for folder in (toy_run.best, toy_run.last))
    scores = [row["val_union"] for row in toy_run.metrics]
    assert scores[best.training.epoch - 1] == max(scores) and last.training.epoch == 8
    assert best.training.recipe["norms"] == ["linf", "l1"] and best.training.recipe["opt"]["polar"] == "quintic"
    assert best.training.seconds > 0 and best.environment["torch"] and best.training.status == "finished"


def test_the_log_has_every_diagnostic(toy_run):
    row = toy_run.metrics[-1]
    names = "train_loss val_clean val_linf val_union best_minus_last condition_mean spectral_norm_max"
    names += " gradient_nuclear_norm momentum_nuclear_norm gradient_update_product orthogonalisation_error"
    assert all(row[name] >= 0 for name in [*names.split(), "radius_estimate_l1"])
    assert set(row["layers"]["3.weight"]) == {"spectral_norm", "condition", "stable_rank", "ceiling"}


def test_adversarial_training_makes_a_model_more_robust(train, test_images):
    plain, robust = (train(norms, norms=norms, epochs=5, eps={"linf": 0.12}) for norms in ("none", "linf"))
    plain, robust = (evaluate(load_model(run.last), *test_images, {"linf": 0.12}) for run in (plain, robust))
    assert plain.clean_accuracy > 0.8 and robust.robust_accuracy["linf"] > plain.robust_accuracy["linf"]


@pytest.mark.parametrize("norm", THREATS)
def test_the_training_attack_reaches_pyautoattacks_loss(norm, toy_run, test_images):
    model, (x, y), radius = load_model(toy_run), test_images, THREATS[norm]
    points, _, fooled = Adversary(model, Threat.parse(norm, radius), 10, CPU)(x, y, x, y)
    reference = APGDAttack(model, n_iter=10, norm=get_norm(norm).reference_name, eps=radius, device="cpu")
    reference.init_hyperparam(x)
    theirs = reference.attack_single_run(x, y, x_init=x)[0]
    assert F.cross_entropy(model(points), y) >= 0.97 * F.cross_entropy(model(theirs), y)
    assert get_norm(norm).size((points - x).flatten(1)).max() <= radius * (1 + 1e-5)
    assert torch.equal(fooled, model(points).argmax(1) != y) or fooled.sum() > (model(points).argmax(1) != y).sum()


@pytest.mark.parametrize("broken", ["everywhere", "off the clean images"])
def test_nan_logits_are_never_right_in_validation(broken, plan):
    own = plan()

    def zeroth_class(x):
        on_grid = ((255 * x).round() / 255 == x).flatten(1).all(1, keepdim=True) & (broken != "everywhere")
        return torch.where(on_grid, 0, torch.nan) + torch.eye(4)[0] + 1e-3 * torch.eye(4)[1] * x.mean((1, 2))[:, :1]

    found = validate(Wrapped(zeroth_class), own, CPU)
    assert found["val_union"] == 0
    assert found["val_clean"] == (own.validation.labels == 0).sum() / 32 * (broken != "everywhere")


def test_validation_images_are_held_out(plan):
    training, validation = (
        {row.numpy().tobytes() for row in part.pixels} for part in (plan().training, plan().validation)
    )
    assert len(training) == 256 and len(validation) == 32 and not training & validation


def test_validation_and_diagnostics_do_not_change_the_training_stream(train):
    one = train("a", train_samples=96, augment=True)
    other = train("b", train_samples=96, augment=True, val_samples=9, val_steps=1, diagnostics_every=0)
    assert weights(one.last) == weights(other.last) != weights(train("c", train_samples=96, seed=1).last)


@pytest.mark.parametrize(
    ("schedule", "warmup", "factors"),
    [("piecewise", 0, [1, 0.1, 0.01]), ("cosine", 0, [1, 0.75, 0.25]), ("constant", 0.5, [1 / 12, 0.75, 1])],
)
def test_every_parameter_group_follows_the_schedule(schedule, warmup, factors, plan):
    own = plan(schedule=schedule, warmup=warmup, epochs=3, lr=0.5, opt={"aux_lr": 0.01})
    learner = Learner(own, CPU)
    for number, factor in zip((0, 8, 16), factors, strict=True):
        step(learner, own, number)
        rates = [group["lr"] for group in learner.optimizer.param_groups]
        assert rates == pytest.approx([factor * rate for rate in (0.01, 0.5, 0.01, 0.01)])


@pytest.mark.parametrize("options", [{"optimizer": "sam"}, {"awp": 0.01}, {"optimizer": "sam", "awp": 0.01}])
def test_extra_passes_update_batchnorm_once(options, plan):
    buffers = []
    for own in (plan(), plan(**options)):
        step(Learner(own, CPU), own)
        buffers.append(dict(own.model.named_buffers()))
    torch.testing.assert_close(*buffers, atol=0, rtol=0)


def test_accumulation_leaves_the_step_unchanged(plan):
    vit = {"arch": "timm:vit_tiny_patch16_224", "arch_opt": {"depth": 1, "patch_size": 4}, "optimizer": "sgd"}
    plans = [plan(**vit, accumulate=parts) for parts in (1, 4)]
    for own in plans:
        step(Learner(own, CPU), own)
    torch.testing.assert_close(*(own.model.state_dict() for own in plans), atol=1e-4, rtol=0)


def test_norms_are_drawn_in_proportion_to_their_error(plan):
    for choice, share in (("error", 0.25), ("uniform", 0.5)):
        sampler = NormSampler(plan(norm_choice=choice).recipe)
        sampler.observe([90_000, 30_000], [100_000, 100_000])
        assert sum(sampler.choose(number)[0] for number in range(2000)) / 2000 == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    "extra",
    [{"ema": 0.9}, {"awp": 0.01}, {"label_smoothing": 0.1}, {"trades": 6}, {"norm_choice": "max"}],
    ids=lambda extra: next(iter(extra)),
)
def test_each_option_changes_the_result(extra, train):
    assert weights(train("a", train_samples=64, epochs=1, **extra).last) != weights(
        train("b", train_samples=64, epochs=1).last
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "sam", "timm:lion"])
def test_the_options_combine_with_every_optimizer(optimizer, train):
    extras = {"ema": 0.5, "awp": 0.005, "label_smoothing": 0.1, "trades": 1, "norm_choice": "max", "logit_pairing": 1}
    rows = train("run", optimizer=optimizer, lr=0.02, **extras).metrics
    assert rows[1]["train_loss"] < rows[0]["train_loss"] and rows[0]["share_l1"] == rows[0]["share_linf"] == 1


def test_early_stopping(train):
    run = train("run", optimizer="sgd", lr=1e-9, epochs=30, patience=2, train_samples=32)
    assert run.info.status == "finished" and 3 <= run.info.epoch < 30


def test_fine_tuning_starts_from_the_model_and_takes_its_settings(toy_run, cli):
    cli("train", "--recipe", "e-at", "--init", toy_run.path, "--lr", "1e-7", "--attack-steps", "1", "--out", "run")
    before, after = (dict(load_model(path).named_parameters()) for path in (toy_run, "run/last"))
    torch.testing.assert_close(before, after, atol=1e-4, rtol=0)
    assert Manifest.load("run/last/manifest.json").radii == Manifest.load(toy_run.best / "manifest.json").radii


def test_an_image_folder_trains_and_its_own_images_are_flagged(train, cli):
    run = train(
        "run", dataset=image_folder("pets"), image_size=8, batch_size=16, val_samples=8, augment=True, workers=0
    )
    assert json.loads(cli("attack", run.last, "--norms", "linf", "--json").stdout)["samples"] == 16
    Path("pets/train").rename("flat")
    run = train("leaky", dataset="flat", image_size=8, batch_size=16, val_samples=8, epochs=1, workers=0)
    assert "leak" in json.loads(cli("attack", run.last, "--norms", "linf", "--json").stdout)["flags"]


def test_divergence_exits_1_keeps_the_best_model_and_shows_in_the_report(words, cli, monkeypatch):
    original = Learner.step
    monkeypatch.setattr(Learner, "step", lambda s, n, x, *rest: original(s, n, x if n < 10 else x * torch.nan, *rest))
    for _ in range(2):
        assert "diverged" in cli(*words, "--epochs", "3", "--out", "checkpoints/run", code=1).stderr
    assert load_model("checkpoints/run")(torch.rand(1, 1, 8, 8)).isfinite().all()
    assert "Runs that diverged" in cli("report").stdout


def test_a_run_is_never_overwritten(words, cli, refused):
    first = cli(*words).stdout.strip()
    before = contents(first)
    assert "already done" in cli(*words).stderr
    refused("lr is 0.03, not 0.1", *words, "--lr", "0.1", "--out", first)
    assert cli(*words, "--lr", "0.1").stdout.strip() != first
    refused("not empty and is not a run", *words, "--out", "checkpoints")
    assert contents(first) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--optimizer", "moun"], "Did you mean 'muon'"),
        (["--opt", "momentun=0.9"], "Did you mean 'momentum'"),
        (["--optimizer", "sgd", "--opt", "polar=svd"], "unknown option of sgd 'polar'"),
        (["--optimizer", "sam", "--opt", "nestrov=true"], "Did you mean 'nesterov'"),
        (["--opt", "polar=cubik"], "Did you mean 'cubic'"),
        (["--opt", "momentum=high"], "takes a number"),
        (["--arch", "smallcnn"], "Did you mean 'small-cnn'"),
        (["--dataset", "cifra10"], "Did you mean 'cifar10'"),
        (["--dataset", "gone.npz"], "no data at gone.npz"),
        (["--norms", "linf,l3"], "unknown norm"),
        (["--epochs", "0"], "epochs"),
        (["--lr", "nan"], "lr"),
        (["--accumulate", "5"], "multiple of"),
        (["--train-samples", "9999"], "too few"),
        (["--recipe", "papr"], "Did you mean 'paper'"),
        (["--init", "nowhere"], "no model or run"),
        (["--device", "tpu"], "cannot use the device"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(flags, cause, words, refused):
    refused(cause, *words, *flags)
    assert not contents(".")


def test_a_dry_run_writes_nothing(words, cli):
    text = cli(*words, "--dry-run").stdout
    assert all(part in text for part in ('optimizer = "muon"', "muon/hidden", "Estimated time")) and not contents(".")


@pytest.mark.parametrize("name", [name for name in recipe_names() if name.startswith("paper-")])
def test_the_papers_recipes(name):
    recipe = complete_recipe(resolve_recipe(name, {}))
    assert name == f"paper-{recipe.arch}-{recipe.optimizer}" and recipe.schedule == "piecewise"
    rates = {"paper-vit-l-adamw": 5e-5, "paper-resnet50-muon": 1e-4, "paper-resnet50-adamw": 1e-4}
    assert recipe.lr == rates.get(name, 1e-3 if "vit" in name else 1.0)
    assert recipe.attack_steps == ({"linf": 5, "l1": 15} if "resnet50" in name else {"linf": 10, "l1": 10})
    assert recipe.opt["weight_decay"] == (0.02 if name == "paper-vit-l-adamw" else 5e-4)


def test_a_run_and_its_evaluation_free_their_weights_at_once(train):
    """A sweep trains one large model after another, and the cycle collector does not see the size of a tensor."""

    def held():
        return sum(issubclass(type(each), torch.Tensor) and not each.is_meta for each in gc.get_objects())

    def work(name):
        evaluate(load_model(train(name).best), torch.rand(2, 1, 8, 8), torch.tensor([0, 1]), {"linf": 0.1})

    work("first")  # torch's lazy imports keep the frames that triggered them.
    gc.collect()
    gc.disable()
    try:
        before = held()
        work("second")
        assert held() == before
    finally:
        gc.enable()
