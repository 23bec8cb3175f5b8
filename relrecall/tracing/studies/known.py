"""Goes once nothing imports it."""

from typing import Any

from relrecall.tracing.trace import trace_facts  # noqa: F401
from relrecall.tracing.tracer import Tracer


class GatedFacts(Tracer):
    def traced(self, restorations: Any) -> Any:
        return self.averaged(restorations)
