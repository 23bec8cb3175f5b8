"""Opening a saved result."""

import os
from typing import Any

import relrecall
from relrecall.models.load import ModelLike, load_model
from relrecall.results.archive import archive_path, read_archive
from relrecall.results.result import Result


def load(path: str | os.PathLike[str], *, model: ModelLike | None = None) -> Any:
    """Open a saved result. A class of your own must be defined or imported first.

    Args:
        path: A file that `save` wrote, or a report's folder.
        model: What a probe, or a result over episodes, is to run. Unless it has edits of its own, it gets the
            saved ones. By default the model that the result names is loaded when it is first needed.
    """
    result = read_archive(archive_path(path), lambda name: getattr(relrecall, name, None))
    runs_a_model = type(result).with_model is not Result.with_model
    if model is None or not runs_a_model:
        return result
    model = load_model(model)
    return result.with_model(model if model.edits else model.with_edits(*result.edits))
