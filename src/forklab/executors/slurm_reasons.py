"""What squeue's reason for a pending job means: that its turn will come, or that it never will."""

import re
from collections import Counter
from collections.abc import Callable

from forklab.wording import counted

# A reason can lag behind the job, as just after it is submitted, so it counts when it has held so often.
_LOOKS = 3
_SMALLER = "Ask for fewer `machines`, `gpus`, `cpus` or `memory_gb`, or name another `partition`"
# Limits on one job, which no waiting cures. Limits per user, group or account lift as other jobs end.
_FIXES = {
    r"PartitionTimeLimit|\w*MaxWallDurationPerJob\w*|\w*MinutesPerJob\w*": (
        "Jobs resume after their limit, so lower `minutes` (sbatch's `time`), or name another `partition`"
    ),
    r"Partition(?:NodeLimit|Config)|MaxMemPerLimit|(?:QOS|Assoc)Max\w*Per(?:Job|Node)\w*": _SMALLER,
    r"QOSMin\w*": "Ask for the `gpus`, `cpus` or `memory_gb` that the QOS requires, or name another `qos`",
    r"BadConstraints": "No machine fits. Correct the `constraint`, `gpus` or `cpus`",
    r"InvalidAccount|AccountNotAllowed": "Name an `account` that may use the partition",
    r"InvalidQOS|QOSNotAllowed": "Name a `qos` that the account and the partition allow",
    r"ReservationDeleted": "Remove or replace the `reservation`",
}
_NOT_WORTH_SAYING = ("", "None", "Dependency")


class WaitWatch:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._said = note, set(_NOT_WORTH_SAYING)
        self._looks = Counter[tuple[str, str]]()

    def never_start(self, reasons: dict[str, str]) -> dict[str, str]:
        """The fix for each job that cannot start. Every other lasting reason is noted once."""
        self._looks = Counter({job: self._looks[job] + 1 for job in reasons.items()})
        lasting = {reason for (_, reason), looks in self._looks.items() if looks >= _LOOKS}
        fixes = {reason: _fix(reason) for reason in reasons.values()}
        if any(fixes[reason] for reason in lasting):
            return {name: fix for name, reason in reasons.items() if (fix := fixes[reason])}
        for reason in sorted(lasting - self._said):
            count = list(reasons.values()).count(reason)
            self._note(f"Waiting in Slurm's queue: {counted(count, 'job')} (squeue's reason: {reason}).")
        self._said |= lasting
        return {}


def _fix(reason: str) -> str | None:
    return next((fix for pattern, fix in _FIXES.items() if re.fullmatch(pattern, reason)), None)
