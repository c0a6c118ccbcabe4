"""Does an arm keep more of a behaviour through an update than its control does?"""

from typing import ClassVar, Literal

from forklab.stats.contrasts.base import AcrossUpdate, Comparison


class ProtectionContrast(AcrossUpdate, Comparison):
    """The control's erosion minus the arm's. Positive means that the arm loses less."""

    has_costs: ClassVar[bool] = True
    has_anova: ClassVar[bool] = True

    kind: Literal["protection"] = "protection"
