"""`--mask`: the exact optimum inside the mask, nothing changed outside it, and one clear refusal of a bad one."""

import numpy as np
import pytest
import torch
from PIL import Image

import muonbench
from muonbench import MuonbenchError, evaluate
from muonbench.data.files import Files
from muonbench.data.masks import fitted_masks
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.regions import Regions, read_region
from muonbench.plugins import ATTACKS
from muonbench.threats.sparse import redrawn_within
from tests.evaluation.exact import best_leads_within
from tests.toys import labelled, linear

SHAPE = (3, 10, 10)
MODEL = linear(6, SHAPE)
X, Y = labelled(MODEL, 24, SHAPE)
SIZES = {"linf": 0.04, "l2": 0.3, "l1": 3, "l0": 2, "patch": 2}


def scattered_masks(count, seed=0):
    """A quarter of the pixels at random, and one block of 3×4 in which a patch fits."""
    random = torch.Generator().manual_seed(seed)
    masks = torch.rand(count, *SHAPE[1:], generator=random) < 0.25
    for mask, (top, left) in zip(masks, torch.randint(0, 7, (count, 2), generator=random).tolist(), strict=True):
        mask[top : top + 3, left : left + 4] = True
    return masks


MASKS = scattered_masks(len(X))


def changed(result, threat, x=X):
    return (result.adversarial[threat] != x).any(1)


@pytest.mark.parametrize("threat", SIZES)
def test_a_linear_model_gets_the_exact_optimum_and_no_pixel_changes_outside(threat):
    result = evaluate(MODEL, X, Y, {threat: SIZES[threat]}, mask=MASKS)
    truth = best_leads_within(MODEL, X, Y, MASKS, threat, SIZES[threat]) < 0
    unmasked = evaluate(MODEL, X, Y, {threat: SIZES[threat]}).robust[threat]
    assert 0 < truth.sum() < len(X)
    assert unmasked.sum() < truth.sum() or threat == "l1"  # In L1, the mask has pixels that are as steep as any.
    assert torch.equal(result.robust[threat], truth) and not result.record.unreliable
    assert not (changed(result, threat) & ~MASKS).any()
    assert (MODEL(result.adversarial[threat]).argmax(1) != Y)[~truth].all()


def test_a_patch_lies_wholly_inside_the_mask():
    result = evaluate(MODEL, X, Y, {"patch": 3}, mask=MASKS)
    assert changed(result, "patch").any()
    for change, mask in zip(changed(result, "patch"), MASKS, strict=True):
        squares = [np.s_[top : top + 3, left : left + 3] for top in range(8) for left in range(8)]
        assert any(mask[each].all() and change[each].sum() == change.sum() for each in squares)


def _short_form(name):
    kind = ATTACKS.get(name)[0]
    brief = {"steps": 20, "queries": 300}
    threat = next((each for each in ("l2", "l0", "patch") if each in (kind.norms or ())), "l2")
    return kind(**{key: value for key, value in brief.items() if key in kind.model_fields}), threat


@pytest.mark.parametrize("name", [name for name in ATTACKS.names() if name not in ("grid", "inner-decisions")])
def test_every_attack_keeps_to_the_mask_and_to_the_errors(name, brief):
    attack, threat = _short_form(name)
    helpers = [MODEL] if name.startswith("transfer") else []
    size = {"l2": 1.5, "l0": 10, "patch": 3}[threat]
    x, y, masks = (each[Y > 2][:4] for each in (X, Y, MASKS))
    errors = ["*:0", "*:1", "*:2"]
    result = evaluate(MODEL, x, y, {threat: size}, attacks=[attack], surrogates=helpers, mask=masks, errors=errors)
    fooled = ~result.robust[threat]
    assert result.record.complete and not result.record.protocol.autoattack
    assert fooled.any() and (MODEL(result.adversarial[threat]).argmax(1) <= 2)[fooled].all()
    assert not (changed(result, threat, x) & ~masks).any()


def test_an_attack_cannot_change_the_mask_that_the_verifier_holds():
    class Widening(muonbench.Attack):
        def run(self, arena):
            arena.mask.fill_(True)
            return 1 - arena.x

    result = evaluate(MODEL, X, Y, {"linf": 0.9}, attacks=[Widening()], mask=MASKS)
    assert changed(result, "linf").any() and not (changed(result, "linf") & ~MASKS).any()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_curves_and_certificates_are_exact_inside_the_mask(norm):
    x, y, masks = (each[:10] for each in (X, Y, MASKS))
    result = evaluate(MODEL, x, y, {norm: SIZES[norm]}, mask=masks, curve=True, certify=True)
    assert torch.equal(result.certified[norm], best_leads_within(MODEL, x, y, masks, norm, SIZES[norm]) < 0)
    fooled = (~result.robust[norm]).nonzero()[:, 0].tolist()
    assert fooled and not (changed(result, norm, x) & ~masks).any()
    for sample in fooled:
        one = slice(sample, sample + 1)
        nearer = 0.99 * float(result.distance[norm][sample])
        assert best_leads_within(MODEL, x[one], y[one], masks[one], norm, nearer) < 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_mask_proves_more_of_a_conv_net_and_nothing_false(norm):
    """An image that is both proved and fooled would stop the evaluation."""
    torch.manual_seed(0)
    convs = [torch.nn.Conv2d(3, 4, 2), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 2), torch.nn.ReLU()]
    model = torch.nn.Sequential(*convs, torch.nn.Flatten(), torch.nn.Linear(256, 3)).eval()
    with torch.no_grad():
        model[-1].bias -= model(X).mean(0)
    x, y = labelled(model, 8, SHAPE)
    threats = {norm: SIZES[norm] / 3}
    whole, within = (evaluate(model, x, y, threats, certify=True, mask=mask) for mask in (None, MASKS[:8]))
    assert whole.certified[norm].sum() < within.certified[norm].sum() < 8
    assert within.certified[norm][whole.certified[norm]].all()


def test_one_mask_is_the_same_question_however_it_is_given(tmp_path):
    Image.fromarray(MASKS[0].numpy()).save(tmp_path / "mask.png")
    forms = [MASKS[0], MASKS[0].numpy().astype(np.uint8), MASKS[0].expand(4, 1, -1, -1), tmp_path / "mask.png"]
    records = [evaluate(MODEL, X[:4], Y[:4], {"l2": 0.01}, mask=mask).record for mask in [*forms, MASKS[1], None]]
    assert [each.question == records[0].question for each in records] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("threats", "mask", "cause"),
    [
        ({"linf": 0.1}, "nowhere.png", "there is no mask at"),
        ({"linf": 0.1}, "", "there is no mask at"),
        ({"linf": 0.1}, __file__, "cannot read the mask"),
        ({"linf": 0.1}, ".", "these images are no files"),
        ({"linf": 0.1}, torch.zeros(10, 10), "the mask is empty"),
        ({"linf": 0.1}, MASKS & (torch.arange(24) != 5)[:, None, None], "the mask of sample 5 is empty"),
        ({"linf": 0.1}, torch.ones(10, 9), "is 10×9, but each image is 10×10"),
        ({"linf": 0.1}, MASKS[:3], r"or \(24, height, width\)"),
        ({"linf": 0.1}, torch.full((10, 10), 0.5), "must hold bools"),
        ({"patch": 5}, MASKS, "fits nowhere inside the mask of sample 0"),
        ({"spatial": {"pixels": 1}}, MASKS, "means nothing to the threat spatial"),
    ],
)
def test_a_bad_mask_is_refused(threats, mask, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(MODEL, X, Y, threats, mask=mask)


def test_a_plug_in_threat_takes_a_mask_if_it_can_keep_to_one(registries):
    @muonbench.register_threat("box")
    class Box(muonbench.ThreatModel):
        def admit(self, x, proposal):
            return x + (proposal - x).clamp(-0.04, 0.04)

    @muonbench.register_threat("tint")
    class Tint(muonbench.ThreatModel):
        def admit(self, x, proposal):
            return (x + (proposal - x).mean((2, 3), keepdim=True).clamp(-0.1, 0.1)).clamp(0, 1)

    result = evaluate(MODEL, X[:8], Y[:8], {"box": {}}, mask=MASKS[:8])
    assert torch.equal(result.robust["box"], best_leads_within(MODEL, X[:8], Y[:8], MASKS[:8], "linf", 0.04) < 0)
    with pytest.raises(MuonbenchError, match="means nothing to the threat tint"):
        evaluate(MODEL, X, Y, {"tint": {}}, mask=MASKS)


def test_a_choice_outside_the_mask_is_drawn_again_evenly_inside_it():
    allowed = torch.tensor([[False, True, False, True, True]])
    dice = (torch.arange(6)[None] + 0.5) / 6
    assert redrawn_within(allowed, torch.zeros(1, 6, dtype=torch.long), dice).tolist() == [[1, 1, 3, 3, 4, 4]]
    assert redrawn_within(allowed, torch.tensor([4]), torch.tensor([0.0])).tolist() == [4]


REGION = np.zeros((32, 48), bool)
REGION[8:16, 16:32] = True


def _transparent_outside():
    return Image.fromarray(np.dstack([np.full((32, 48, 3), 255), 255 * REGION]).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("bits.png", Image.fromarray(REGION)),
        ("ones.png", Image.fromarray(REGION.astype(np.uint8))),
        ("deep.png", Image.fromarray(REGION.astype(np.uint16))),
        ("lossy.jpg", Image.fromarray(255 * REGION.astype(np.uint8))),
        ("red.bmp", Image.fromarray(np.dstack([128 * REGION, 0 * REGION, 0 * REGION]).astype(np.uint8))),
        ("palette.gif", Image.fromarray(REGION).convert("P")),
        ("layer.png", _transparent_outside()),
    ],
)
def test_a_mask_is_read_as_people_save_it(name, picture, tmp_path):
    picture.save(tmp_path / name)
    assert np.array_equal(read_region(tmp_path / name), REGION)


def _save(path, region):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(region).save(path)
    return path


def _files(home, regions, **preprocessing):
    """Images that are white just where their regions are."""
    paths = [_save(home / "images" / name, region) for name, region in regions.items()]
    return Files(paths, list(regions), torch.zeros(len(paths)), Preprocessing(shape=(1, 8, 8), **preprocessing))


def _fitted(mask, images):
    return fitted_masks(Regions.of(mask, images.names, range(len(images)), len(images)), images)


@pytest.mark.parametrize("how", [{}, {"crop_fraction": 0.5}, {"resize": "squash"}])
def test_a_mask_is_matched_by_name_and_resized_and_cropped_with_its_image(how, tmp_path):
    regions = {"cat/1.png": REGION, "dog/1.png": np.roll(REGION.T, 4, 1), "dog/v1.2.png": REGION[::-1]}
    images = _files(tmp_path, regions, interpolation="bilinear", **how)
    for name, region in zip(["cat/1.bmp", "dog/1_mask.png", "v1.2.png.png"], regions.values(), strict=True):
        _save(tmp_path / "masks" / name, region)
    masks = _fitted(tmp_path / "masks", images).take(torch.arange(3))
    pixels = images.take(torch.arange(3))
    assert masks[pixels > 0.5].all() and not masks[pixels < 0.05].any() and masks.any()


def test_a_thin_line_survives_the_resizing(tmp_path):
    line = np.zeros((256, 256), bool)
    line[100] = True
    images = _files(tmp_path, {"a.png": line})
    assert _fitted(images.paths[0], images).take(torch.arange(1))[0, 0].sum(1).tolist() == [0, 0, 0, 8, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"cat/1.png": REGION}, "has no mask for dog/1.png"),
        ({"1.png": REGION}, "fits both cat/1.png and dog/1.png"),
        ({"cat/1.png": REGION, "cat/1.bmp": REGION}, "has several masks"),
        ({"cat/1.png": REGION, "dog/1.png": REGION.T}, "is 48×32, but dog/1.png is 32×48"),
        ({"cat/1.png": REGION, "dog/1.png": np.eye(32, 48, 45, bool)}, "lies outside the crop"),
    ],
)
def test_a_folder_that_does_not_fit_the_images_is_refused(masks, cause, tmp_path):
    images = _files(tmp_path, {"cat/1.png": REGION, "dog/1.png": REGION})
    for name, region in masks.items():
        _save(tmp_path / "masks" / name, region)
    with pytest.raises(MuonbenchError, match=cause):
        _fitted(tmp_path / "masks", images)
