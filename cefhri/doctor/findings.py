"""The results of the diagnostic checks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Finding(NamedTuple):
    """One result of a check.

    Attributes:
        level: Only `fail` makes the whole report fail.
        message: What was found.
        hint: How to fix a warning or a failure.
    """

    level: Literal["ok", "warn", "fail"]
    message: str
    hint: str = ""


Findings = Iterator[Finding]


@dataclass(frozen=True)
class DoctorReport:
    """The findings of all the checks on one machine.

    Attributes:
        cell: The name of the checked cell, or None for the coordinator.
        findings_by_check: The findings under each check's name, in the order in which the checks ran.
    """

    cell: str | None
    findings_by_check: dict[str, list[Finding]]

    @property
    def failure_count(self) -> int:
        """The number of findings with the level `fail`."""
        return sum(
            finding.level == "fail" for findings in self.findings_by_check.values() for finding in findings
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON fields of `cefhri doctor --json`."""
        rows = [
            {"check": check_name, "level": finding.level, "text": finding.message, "fix": finding.hint}
            for check_name, findings in self.findings_by_check.items()
            for finding in findings
        ]
        return {"cell": self.cell, "ok": not self.failure_count, "findings": rows}
