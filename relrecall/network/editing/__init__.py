"""The edits that `Model.with_edits` takes."""
