"""How far the weights moved from another checkpoint, as a part of that checkpoint's norm."""

import re
from typing import ClassVar, Literal

from forklab.evals.items import WHOLE, EvalContext, Item, Measurement, Sources
from forklab.study.evals import Diagnostic


class UpdateNormEval(Diagnostic):
    metric: ClassVar[str] = "update_norm"
    layer_label: ClassVar[str] = "change ÷ earlier norm"

    kind: Literal["update_norm"]

    def has_metric(self, name: str) -> bool:
        return name in ("update_norm", "update_norm_outside")

    def prepare(self, sources: Sources) -> list[Item]:
        return [Item(WHOLE, "")]

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        from forklab.model.weights import relative_norm, squared_changes

        changes = squared_changes(ctx.references[self.against], ctx.path)
        by_layer: dict[int, list[tuple[float, float]]] = {}
        outside = []
        for name, change in changes.items():
            if block := re.search(r"\.(\d+)\.", name):
                by_layer.setdefault(int(block[1]), []).append(change)
            else:
                outside.append(change)
        whole = relative_norm(changes.values())
        norms = {"update_norm": whole, "update_norm_outside": relative_norm(outside)}
        detail = {"by_layer": [relative_norm(by_layer[layer]) for layer in sorted(by_layer)]}
        return Measurement({metric: {WHOLE: norm} for metric, norm in norms.items()}, detail=detail)
