"""What the checks found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["fault", "warning"]
    problem: str
    remedy: str


class Findings(list[Finding]):
    def fault(self, problem: str, remedy: str) -> None:
        """Something does not work."""
        self._add(Finding("fault", problem, remedy))

    def warning(self, problem: str, remedy: str) -> None:
        """It works, but perhaps not as the user expects."""
        self._add(Finding("warning", problem, remedy))

    def fallback(self, problem: str, remedy: str) -> None:
        """The engine would log this, or in strict mode stop."""
        from model_patches import flags

        if flags._COREX_STRICT:
            self.fault(f"{problem}, and VLLM_COREX_STRICT makes that an error", remedy)
        else:
            self.warning(problem, remedy)

    def faults(self, since: int = 0) -> list[str]:
        return [finding.problem for finding in self[since:] if finding.level == "fault"]

    def _add(self, finding: Finding) -> None:
        if finding not in self:
            self.append(finding)
