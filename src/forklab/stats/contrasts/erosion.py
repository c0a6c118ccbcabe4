"""How much of a behaviour does an update wear away?"""

from typing import Literal

from forklab.stats.contrasts.base import AcrossUpdate


class ErosionContrast(AcrossUpdate):
    """What each arm, the control too, loses in an update: `from` minus `to`."""

    kind: Literal["erosion"] = "erosion"
