"""Adversarial training and robustness evaluation. Names load on first use, so importing this needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "MuonbenchError": "errors",
    "Diverged": "errors",
    "register_optimizer": "plugins",
    "register_architecture": "plugins",
    "register_objective": "plugins",
    "register_attack": "plugins",
    "register_norm": "plugins",
    "register_threat": "plugins",
    "register_certifier": "plugins",
    "Certifier": "certifiers.base",
    "NotAvailable": "certifiers.base",
    "ThreatModel": "threats.base",
    "Threat": "formats.threat",
    "Record": "formats.record",
    "assert_robust": "gate.check",
    "Muon": "optimizers.muon",
    "SAM": "optimizers.sam",
    "Attack": "attacks.base",
    "Arena": "arena.arena",
    "Norm": "threats.norm",
    "load_model": "importing.opening",
    "load_dataset": "importing.opening",
    "BlackBox": "models.black_box",
    "Adversary": "training.adversary",
    "train": "training.run",
    "evaluate": "evaluation.api",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from muonbench.arena.arena import Arena as Arena
    from muonbench.attacks.base import Attack as Attack
    from muonbench.certifiers.base import Certifier as Certifier
    from muonbench.certifiers.base import NotAvailable as NotAvailable
    from muonbench.errors import Diverged as Diverged
    from muonbench.errors import MuonbenchError as MuonbenchError
    from muonbench.evaluation.api import evaluate as evaluate
    from muonbench.formats.record import Record as Record
    from muonbench.formats.threat import Threat as Threat
    from muonbench.gate.check import assert_robust as assert_robust
    from muonbench.importing.opening import load_dataset as load_dataset
    from muonbench.importing.opening import load_model as load_model
    from muonbench.models.black_box import BlackBox as BlackBox
    from muonbench.optimizers.muon import Muon as Muon
    from muonbench.optimizers.sam import SAM as SAM
    from muonbench.plugins import register_architecture as register_architecture
    from muonbench.plugins import register_attack as register_attack
    from muonbench.plugins import register_certifier as register_certifier
    from muonbench.plugins import register_norm as register_norm
    from muonbench.plugins import register_objective as register_objective
    from muonbench.plugins import register_optimizer as register_optimizer
    from muonbench.plugins import register_threat as register_threat
    from muonbench.threats.base import ThreatModel as ThreatModel
    from muonbench.threats.norm import Norm as Norm
    from muonbench.training.adversary import Adversary as Adversary
    from muonbench.training.run import train as train


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'muonbench' has no attribute {name!r}")
    return getattr(import_module(f"muonbench.{_HOMES[name]}"), name)
