"""The evaluation of an ONNX file: the attacks search on its twin, and onnxruntime gives every verdict."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torch import Tensor

from muonbench.arena.judged import judged_by
from muonbench.arena.probe import Probed, probe
from muonbench.attacks.rounded_steps import EightBits
from muonbench.evaluation.blocks import BlockRunner
from muonbench.evaluation.engine import Evaluation
from muonbench.evaluation.suites import SUITES
from muonbench.evaluation.threat_ledger import ThreatLedger
from muonbench.findings import Findings
from muonbench.models.onnx.twin import ProvedTwin

_DEVIATIONS = 4.0
"""The file judges every point at which its twin's margin is under so many times the usual difference between them."""
_CLOSE_CORRELATION = 0.9
_CHANCE_SHARE = 0.02
"""A share of the correct images. On so few, the file may hold where its twin is far past the boundary."""


@dataclass
class OnnxEvaluation(Evaluation):
    converted: ProvedTwin

    @property
    def searches_the_model_itself(self) -> bool:
        return not self.converted.error

    def _probe(self, stack: ExitStack, images: Tensor, batch_size: int) -> Probed:
        runtime = replace(self.runtime, compile=False)  # The twin walks through its graph in Python.
        probed = probe(self.converted.model, images, runtime, batch_size, self.options.eot, self.protocol.criterion)
        unrounded = ", without the file's rounding" if self.converted.error else ""
        probed.findings.note(
            f"Every verdict is onnxruntime's. The attacks searched on a twin that was converted from the graph"
            f"{unrounded}."
        )
        if self.converted.correlation < _CLOSE_CORRELATION:
            probed.findings.warn(
                "gradients",
                f"Rounding moves the file's outputs far: their correlation with the twin's is only"
                f" {self.converted.correlation:.2f}, so its gradients may miss what fools the file. Quantise fewer"
                " operations, or calibrate on more images.",
            )
        return probed

    def _examine(self, runner: BlockRunner, x: Tensor, classes: int, findings: Findings) -> None:
        """It is the twin that must be smooth, so the file takes over the verdicts only after the checks."""
        super()._examine(runner, x, classes, findings)
        runner.model = judged_by(self.subject.model, runner.model, _DEVIATIONS * self.converted.error)

    def _search(self, ledger: ThreatLedger, added: bool) -> None:
        super()._search(ledger, added)
        if self.converted.error and not added and not ledger.is_empty:
            self._settle_close_calls(ledger)

    def _settle_close_calls(self, ledger: ThreatLedger) -> None:
        """On these survivors, rounding decides."""
        margins = ledger.samples.lowest_margin
        slack = ledger.model.slack
        if ledger.threat.is_ball and self.suite.name in SUITES:
            ledger.top_up("eight-bits", EightBits(), margins < slack, watched=False)
        count = int((ledger.standing & (margins < -slack)).sum())
        if count >= max(2, math.ceil(_CHANCE_SHARE * int(ledger.correct.sum()))):
            ledger.findings.warn(
                "masking",
                f"Gradient masking under {ledger.threat}: {count} images fall without the file's rounding, and stand"
                " with it. An attack that is made for that rounding may break them. Take the figure of the float model"
                " instead.",
            )
