"""A DataLoader or a Dataset in `evaluate`."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from muonbench import MuonbenchError, evaluate
from tests.evaluation.helpers import MODEL, X, Y
from tests.toys import image_folder, linear

PAIRS = TensorDataset(X, Y)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"pixel_values": x, "labels": int(y)} for x, y in PAIRS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: list(PAIRS),
        lambda: DataLoader(PAIRS, batch_size=7, shuffle=True, drop_last=True),
        lambda: DataLoader(TensorDataset(X, Y, Y), batch_size=3, num_workers=1),
        lambda: DataLoader(Stream(), batch_size=6),
        Stream,
        lambda: zip(X.split(8), Y.split(8), strict=True),
    ],
)
def test_each_kind_gives_the_record_of_the_tensors(make):
    rng = torch.get_rng_state()
    streamed = evaluate(MODEL, make(), threats={"linf": 0.06}, attacks=["race"])
    plain = evaluate(MODEL, X, Y, {"linf": 0.06}, attacks=["race"])
    assert streamed.record.masks == plain.record.masks and streamed.record.question == plain.record.question
    assert torch.equal(streamed.adversarial["linf"], plain.adversarial["linf"]) and torch.equal(
        rng, torch.get_rng_state()
    )


def test_an_image_folder_keeps_its_file_names_and_a_missing_transform_is_named():
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    root, model = image_folder("pets") / "test", linear(4, (3, 8, 8))
    folder = ImageFolder(root, transforms.ToTensor())
    data = evaluate(model, Subset(folder, [5, 2]), threats={"l2": 0.1}, attacks=["race"]).record.data
    assert [root / name for name in data.files] == [root.parent.parent / folder.samples[index][0] for index in (5, 2)]
    with pytest.raises(MuonbenchError, match="ToTensor"):
        evaluate(model, ImageFolder(root), threats={"l2": 0.1})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TensorDataset(4 * X - 2, Y), "leave normalisation to the model"),
        (TensorDataset(X), r"must be \(image, label\)"),
        (DataLoader([(X[0], 0), (X[0, :, :3], 0)]), "resize them"),
        ([], "no samples"),
        (X, "give the labels"),
    ],
)
def test_bad_data_is_refused(data, cause):
    with pytest.raises(MuonbenchError, match=cause):
        evaluate(MODEL, data, threats={"linf": 0.06})
