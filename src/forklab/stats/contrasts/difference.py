"""Does an arm score differently from its control?"""

from typing import ClassVar, Literal

from forklab.stats.contrasts.base import AtStage, Comparison


class DifferenceContrast(AtStage, Comparison):
    """Arm minus control, after one stage."""

    has_costs: ClassVar[bool] = True
    has_anova: ClassVar[bool] = True

    kind: Literal["difference"] = "difference"
