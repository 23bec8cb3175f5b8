"""Goes once nothing imports it."""

import sys

from relrecall.tracing.restoring import dispatch, restoration

sys.modules |= {f"{__name__}.dispatch": dispatch, f"{__name__}.restoration": restoration}
