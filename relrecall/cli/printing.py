"""Results as text and as JSON."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from relrecall.errors import warnings_of


def tell(message: object) -> None:
    """For everything but the results, which alone go to standard output."""
    print(message, file=sys.stderr)


def as_text(results: Mapping[str, Any], table: Any) -> str:
    main, *others = map(repr, results.values())
    if table is not None:
        main += "\n" + table.to_string(index=False, max_rows=50, max_colwidth=60, float_format="%.3f")
    return "\n".join([main, *others])


def as_json(results: Mapping[str, Any]) -> str:
    from relrecall.results.reports import identifier

    (_, main), *others = results.items()
    nested = {identifier(title): result.summary() for title, result in others}
    record = {"settings": main.settings, "warnings": warnings_of(dict(results))}
    return json.dumps(jsonable(main.summary() | record | nested), allow_nan=False)


def jsonable(value: Any) -> Any:
    """JSON's own types, with null for what is not a number."""
    if hasattr(value, "columns"):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
