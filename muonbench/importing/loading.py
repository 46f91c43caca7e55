"""Building the network of a source, and giving it the weights of a checkpoint."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from muonbench.architectures import zoo
from muonbench.errors import MuonbenchError, some
from muonbench.findings import Findings
from muonbench.importing.head_weights import head_tables, stored_outputs
from muonbench.importing.layouts import Weights, fits, load_from_checkpoint
from muonbench.importing.options import ImportOptions
from muonbench.importing.source import Shape, Source
from muonbench.models.adapter import materialise
from muonbench.models.black_box import BlackBox
from muonbench.models.folder import storable_weights
from muonbench.models.head import find_heads, replace_head
from muonbench.models.user_code import OwnNetwork
from muonbench.models.weights import Checkpoint
from muonbench.runtime.randomness import all_forked


@dataclass
class Loading:
    source: Source
    options: ImportOptions
    findings: Findings
    classes: int | None
    shape: Shape
    new_head: bool = False
    """Whether the weights are for another number of classes than the network was built for."""

    def network_with(self, checkpoint: Checkpoint | None) -> OwnNetwork:
        built = self._build("load")
        is_function = bool(built.code and built.code.function)
        if isinstance(built.network, BlackBox):
            if checkpoint:
                raise MuonbenchError("a black box takes no --weights: have its function load them")
        elif checkpoint is None:
            if is_function:
                self._doubt_weights_of_function(built.network)
            elif self.source.missing:
                self._complete_backbone(built.network)
        elif entry := self.source.entry:
            self._load_from_zoo(built.network, checkpoint, entry)
        else:
            content = checkpoint.content
            if not fits(built.network, content):
                with all_forked(torch.device("cpu"), "head"):
                    content = self._fit_head(built.network, checkpoint, is_function)
            load_from_checkpoint(built.network, content, checkpoint.path, self.findings, self.options.weights_key)
        return built

    def _build(self, seed: str) -> OwnNetwork:
        with all_forked(torch.device("cpu"), seed):
            network = self.source.build(self.classes, self.shape)
            built = network if isinstance(network, OwnNetwork) else OwnNetwork(network, None, {})
            materialise(built.network, self.shape)
        storable_weights(built.network)
        return built

    def _fixed_weights(self, network: nn.Module) -> Weights:
        """Those that the user's function gives the network under any seed. The others are random."""
        again = self._build("again").network.state_dict()
        return {name: tensor for name, tensor in network.state_dict().items() if torch.equal(tensor, again[name])}

    def _doubt_weights_of_function(self, network: nn.Module) -> None:
        fixed = self._fixed_weights(network)
        if random := [name for name in network.state_dict() if name not in fixed]:
            self.findings.warn(
                "untrained",
                f"The model was imported without --weights, and its function leaves {some(random)} random. Import it"
                " again with --weights.",
            )
        else:
            self.findings.note("The model was imported without --weights, so it has those that its function gives it.")

    def _complete_backbone(self, network: nn.Module) -> None:
        """A bare backbone gets the same random head at every import. It may lack nothing else."""
        heads = find_heads(network.float(), self.shape)
        if others := [name for name in self.source.missing if name.rpartition(".")[0] not in heads]:
            raise MuonbenchError(
                f"{self.source.architecture} lacks more than its last layer: {some(others)}. Check its --arch-opt"
            )
        with all_forked(torch.device("cpu"), "head"):
            for head in heads.values():
                head.reset_parameters()
        note = f"{self.source.architecture} was published without a last layer, so it got a random one."
        self.findings.adopt(Findings(flags=["untrained"], notes=[note]))

    def _load_from_zoo(self, network: nn.Module, checkpoint: Checkpoint, entry: zoo.Entry) -> None:
        content = checkpoint.content
        key = self.options.weights_key
        if not key and isinstance(content, dict) and entry.weights_key in content:
            key = entry.weights_key
        optional = zoo.normalisation_constants(network)
        convert = partial(entry.convert, network)
        load_from_checkpoint(network, content, checkpoint.path, self.findings, key, optional, convert)

    def _fit_head(self, network: nn.Module, checkpoint: Checkpoint, is_function: bool) -> object:
        """Gives the network the checkpoint's number of classes. Returns the content to load, a head with its backbone.

        If the head is not the cause, the content is returned as it is, and loading it says what does not fit.
        """
        content = checkpoint.content
        heads: list[str] = []
        with suppress(MuonbenchError):
            heads = list(find_heads(network.float(), self.shape))
        if not heads:
            return content
        outputs = stored_outputs(network, content, heads)
        built_for = len(network.get_submodule(heads[0]).weight)  # type: ignore[arg-type]
        if outputs and outputs != built_for and self.options.classes in (None, max(2, outputs)):
            replace_head(network, outputs, self.shape)
            self.new_head = True
        tables = {} if fits(network, content) else head_tables(network, content, heads)
        if not (tables and (is_function or self.source.backbone)):
            return content
        backbone = self.source.backbone() if self.source.backbone else self._fixed_weights(network)
        in_heads = tuple(f"{head}." for head in heads)
        names = network.state_dict().keys()
        backbone = {
            name: tensor for name, tensor in backbone.items() if name in names and not name.startswith(in_heads)
        }
        whole = {key: backbone | table for key, table in tables.items()}
        self.findings.note(
            f"{checkpoint.path} holds only {some(list(next(iter(tables.values()))))}. The other weights are those that"
            f" {self.source.architecture} has without --weights."
        )
        return whole.get("", whole)
