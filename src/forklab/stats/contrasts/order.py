"""Does the order of the data matter?"""

from typing import ClassVar, Literal

from pydantic import Field

from forklab.stats.contrasts.base import OfEither
from forklab.study.spec import Strings


class OrderContrast(OfEither):
    """Two arms that see the same data in different orders: `arm` minus `against`."""

    has_costs: ClassVar[bool] = True
    needs_named_arms: ClassVar[bool] = True

    kind: Literal["order"] = "order"
    arm: Strings = Field(min_length=1)
    """The arm with the order under test, such as the one that sees safety text last."""
    against: str
    """The arm with the other order."""
