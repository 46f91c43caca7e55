"""`muonbench inspect`: one model's spectra, radius estimate and certificate."""

from pathlib import Path
from typing import Any

import torch

from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.data.catalog import at_hand, dataset_name, open_split, relocated
from muonbench.data.images import Images
from muonbench.diagnostics.margins import first_order_radii, margins_and_gradients
from muonbench.diagnostics.spectra import layer_spectra, summarise
from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import Manifest
from muonbench.formats.threat import STANDARD_NORMS, in_order, parse_radius
from muonbench.models.classifier import Classifier
from muonbench.models.folder import open_torch_model
from muonbench.optimizers.build import parameter_roles
from muonbench.threats.norm import get_norm


def _radii(
    model: Classifier, manifest: Manifest, images: Images, samples: int, bound: Lipschitz | None
) -> dict[str, Any]:
    norms, samples = in_order([*STANDARD_NORMS, *manifest.radii]), min(samples, len(images))
    margins, gradients = margins_and_gradients(model, images, samples)
    estimates = first_order_radii(margins, gradients, norms)
    found: dict[str, Any] = {norm: {"estimate": estimates.get(f"radius_estimate_{norm}")} for norm in norms}
    if bound is not None and len(margins):
        x, labels = images.take(torch.arange(samples)), images.labels[:samples]
        with torch.no_grad():
            right = torch.cat([model(part).argmax(1) for part in x.split(32)]) == labels
            radii = {norm: bound.radii(x[right], labels[right], get_norm(norm)) for norm in norms}
        safe = {norm: radii[norm] > float(parse_radius(radius)) for norm, radius in manifest.radii.items()}
        radii["union"] = torch.stack(list(radii.values())).amin(0)
        safe |= {"union": torch.stack(list(safe.values())).all(0)} if safe else {}
        for norm, own in radii.items():
            share = int(safe[norm].sum()) / samples if norm in safe else None
            found[norm] = found.get(norm, {}) | {"certified": float(own.median()), "certified_accuracy": share}
    return {"samples": samples, "radii": found}


def inspect_model(
    path: Path, dataset: str | None = None, data_dir: Path | None = None, samples: int = 256, trust_code: bool = False
) -> dict[str, Any]:
    """Radii are medians over the correctly classified images, and are left out when no data is at hand."""
    model, manifest = open_torch_model(path, trust_code, "inspect")
    image = torch.rand(1, *manifest.preprocessing.shape, generator=torch.Generator().manual_seed(0))
    roles = parameter_roles(model.network, image, model)
    matrices = {name: p for name, p in model.network.named_parameters() if roles[name] != "vector"}
    layers, ceilings = layer_spectra(matrices), manifest.training.ceilings if manifest.training else {}
    found: dict[str, Any] = {"name": manifest.name, "checkpoint": manifest.checkpoint, **summarise(layers)}
    found["layers"] = {
        name: {"role": roles[name], "shape": list(matrices[name].shape), **layer, "ceiling": ceilings.get(name)}
        for name, layer in layers.items()
    }
    try:
        with torch.no_grad():
            found["lipschitz_bound"] = (bound := Lipschitz(model, image)).bound
    except NotAvailable as reason:
        bound = None
        found |= {"lipschitz_bound": None, "no_certificate": str(reason)}
    name = dataset_name(dataset) if dataset else manifest.dataset
    if name and (dataset or at_hand(name, data_dir)):
        name, columns = (name, {}) if dataset else (relocated(name, data_dir), manifest.columns)
        images = open_split(name, data_dir, "test", manifest.preprocessing, manifest.class_names, columns).images
        if images.shape != manifest.preprocessing.shape or images.labels.max() >= manifest.classes:
            raise MuonbenchError(f"the images or labels of {name} do not fit {manifest.name}")
        try:
            found |= _radii(model, manifest, images, samples, bound)
        except NotAvailable as reason:
            found |= {"lipschitz_bound": None, "no_certificate": str(reason)}
            found |= _radii(model, manifest, images, samples, None)
    return found
