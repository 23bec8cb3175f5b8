"""Opening a saved result."""

import os
from typing import TypeVar, overload

import relrecall
from relrecall.errors import RelrecallError
from relrecall.models.load import ModelLike, load_model
from relrecall.results.archive import archive_path, read_archive
from relrecall.results.result import Result

Kind = TypeVar("Kind", bound=Result)


@overload
def load(path: str | os.PathLike[str], *, model: ModelLike | None = None) -> Result: ...
@overload
def load(path: str | os.PathLike[str], kind: type[Kind], *, model: ModelLike | None = None) -> Kind: ...
def load(
    path: str | os.PathLike[str], kind: type[Result] = Result, *, model: ModelLike | None = None
) -> Result:
    """Open a saved result. A class of your own must be defined or imported first.

    A model that has no commit on the hub is known by the hash in `settings["weights"]`. If the part before its dash
    differs, the weights or options do, and the model is refused; other versions of transformers or TransformerLens
    can cause that too. If only the part after it differs, the buffers do, as another machine may round them
    otherwise, and it runs with a warning.

    Args:
        path: A file that `save` wrote, or a report's folder.
        kind: The class that you expect, such as `rr.Probe`. Any other is refused, and an editor knows its members.
        model: What a probe, or a result over episodes, is to run. Unless it has edits of its own, it gets the
            saved ones. By default the model that the result names is loaded when it is first needed.
    """
    if not (isinstance(kind, type) and issubclass(kind, Result)):
        raise RelrecallError(f"kind is a class such as rr.Probe, not {kind!r:.60}. Give a model as model=.")
    result = read_archive(archive_path(path), lambda name: getattr(relrecall, name, None))
    if not isinstance(result, kind):
        raise RelrecallError(f"{path} holds a {type(result).__name__}, and this needs a {kind.__name__}.")
    runs_a_model = type(result).with_model is not Result.with_model
    if model is None or not runs_a_model:
        return result
    model = load_model(model)
    return result.with_model(model if model.edits else model.with_edits(*result.edits))
