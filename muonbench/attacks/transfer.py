"""Examples made on a surrogate model and scored on the target."""

from functools import partial
from typing import ClassVar

from muonbench.arena.arena import Arena
from muonbench.attacks.pgd import PGD
from muonbench.plugins import register_attack


@register_attack("transfer-pgd")
class TransferPGD(PGD):
    """PGD's highest-loss points on each surrogate."""

    black_box: ClassVar[bool] = True

    def run(self, arena: Arena) -> None:
        recipe, craft = f"{self.loss} {self.model_dump_json()}", partial(self.ascend, judged=False)
        for surrogate in arena.surrogates:
            arena.submit(arena.rows, surrogate.examples(arena.ids, arena.threat, recipe, craft))


@register_attack("transfer-cw")
class TransferCW(TransferPGD):
    """CW's highest-loss points on each surrogate."""

    loss: ClassVar[str] = "carlini_wagner"
