from dataclasses import dataclass


@dataclass(frozen=True)
class Alarm:
    """A fault that a referee would raise. One alarm covers all the arms and seeds that have it."""

    kind: str
    finding: str
    advice: str

    @property
    def message(self) -> str:
        return f"{self.finding} {self.advice}"
