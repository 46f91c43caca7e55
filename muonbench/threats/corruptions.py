"""Common corruptions: an average over fixed versions of the images, in which no adversary chooses."""

from pathlib import Path
from typing import ClassVar

from pydantic import Field

from muonbench.data import corrupted
from muonbench.data.catalog import DEFAULT_DATA_DIR
from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.formats.corruptions import COMMON, GENERATED, THREE_D
from muonbench.plugins import register_threat
from muonbench.threats.base import ThreatModel, Versions


@register_threat("corruptions")
class Corruptions(ThreatModel):
    """15 kinds of noise, blur, weather and digital damage, each at five severities."""

    worst_case: ClassVar[bool] = False

    generated: bool | None = None
    """Generate them even for a data set that has published ones."""
    seed: int | None = Field(None, ge=0)
    """The seed of the generated corruptions.  [default: 0]"""

    def versions(self, data: Split, data_dir: Path | None) -> Versions:
        home = Path(data_dir or DEFAULT_DATA_DIR).expanduser()
        if data.source == "imagenet" and not self.generated:
            return Versions("ImageNet-C", corrupted.imagenet_c("ImageNet-C", COMMON, data.images, home))
        if (archive := corrupted.ARCHIVES.get(str(data.source))) and not self.generated:
            return Versions(archive.folder, corrupted.cifar_c(archive, data.images, home))
        if self.generated is False:
            raise MuonbenchError(f"{data.name} has no published corruptions: leave out generated=false")
        return Versions(GENERATED, corrupted.generated(data.images, self.seed or 0))


@register_threat("corruptions-3d")
class Corruptions3D(ThreatModel):
    """ImageNet-3DCC: 12 corruptions that follow the depth of the scene, each at five severities."""

    worst_case: ClassVar[bool] = False

    def versions(self, data: Split, data_dir: Path | None) -> Versions:
        if data.source != "imagenet":
            raise MuonbenchError("corruptions-3d exists only for --dataset imagenet, as it needs each image's depth")
        home = Path(data_dir or DEFAULT_DATA_DIR).expanduser()
        return Versions("ImageNet-3DCC", corrupted.imagenet_c("ImageNet-3DCC", THREE_D, data.images, home))
