"""What the attacks can see of a model: its gradients, its scores or only its labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, blaming_user_code
from muonbench.evaluation.black_box_evaluation import BlackBoxEvaluation
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.onnx_evaluation import OnnxEvaluation
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.suites import WHITE_BOX, Sight
from muonbench.models.black_box import black_box_in
from muonbench.models.fingerprint import Subject
from muonbench.models.onnx.twin import NoTwin, ProvedTwin, onnx_network, proved_twin
from muonbench.store import digest

DEFAULT_QUERIES = 10_000
_SEGMENTS = 4
_BISECTIONS = 10


@dataclass(frozen=True)
class Access:
    kind: Literal["gradients", "scores", "labels"] = "gradients"
    converted: ProvedTwin | None = None
    """For an ONNX file that has one, its twin."""
    cause: str = ""
    """For an ONNX file that has none, why."""

    @property
    def evaluation(self) -> Callable[..., Evaluation]:
        if self.converted:
            return partial(OnnxEvaluation, converted=self.converted)
        return Evaluation if self.kind == "gradients" else BlackBoxEvaluation

    def sight(self, options: AttackOptions, has_twin: bool) -> Sight:
        """It refuses the options that this access can't serve."""
        if self.kind == "gradients":
            if options.queries:
                raise MuonbenchError(
                    "--queries is the budget for a black box, and this model has gradients. To attack it without them,"
                    " wrap it in a muonbench.BlackBox"
                )
            return WHITE_BOX
        for name in ("curve", "certify", "eot"):
            if getattr(options, name):
                raise MuonbenchError(f"--{name} needs gradients, and the model gives only {self.kind}")
        return Sight(self.kind, options.queries or DEFAULT_QUERIES, has_twin)


def access_to(model: nn.Module, images: Tensor, has_twin: bool = False) -> Access:
    """For a model that has been called. `has_twin` says that the user gives one."""
    if box := black_box_in(model):
        return Access(box.access or "scores")
    network = onnx_network(model)
    if network is None or has_twin:
        return Access()
    try:
        return Access(converted=proved_twin(model, network, images))  # type: ignore[arg-type]
    except NoTwin as error:
        return Access("scores", cause=f"The ONNX graph could not be converted to a twin with gradients: {error}.")


def with_gradients(helper: Subject, images: Tensor) -> Subject:
    """A surrogate or the model of --gradients-from, for which an ONNX file's twin stands in."""
    access = access_to(helper.model, images)
    if access.kind != "gradients":
        cause = f". {access.cause}" if access.cause else ""
        raise MuonbenchError(f"{helper.info.name} has no gradients, so it can't guide an attack{cause}")
    return replace(helper, model=access.converted.model) if access.converted else helper


@torch.no_grad()
@blaming_user_code("the model")
def known_by_its_boundaries(subject: Subject, images: Tensor) -> Subject:
    """Two models may give the fixed images the same labels. Where the label changes between real ones, they differ."""
    labels = subject.model(images).argmax(1)
    starts = (labels != labels.roll(1)).nonzero()[:_SEGMENTS, 0]
    shares = images.new_zeros(len(starts), 1, 1, 1)
    for number in range(1, _BISECTIONS + 1) if len(starts) else ():
        middle = shares + 0.5**number
        stays = subject.model(images[starts].lerp(images[starts - 1], middle)).argmax(1) == labels[starts]
        shares = middle.where(stays.view_as(shares), shares)
    seen = [labels.tolist(), shares.flatten().tolist()]
    hashes = {name: digest([getattr(subject.info, name), seen]) for name in ("content_sha256", "identity")}
    return replace(subject, info=subject.info.model_copy(update=hashes))
