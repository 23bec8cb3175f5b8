"""What examples and facts share: acting as a sequence, and being chosen by relation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import xxhash

from relrecall.datasets.readers.rows import simplified
from relrecall.errors import RelrecallError, keeps_warnings, require_count
from relrecall.views.markup import preview

Item = TypeVar("Item")


class Records(Sequence[Item]):
    """Base of `Examples` and `Facts`. A slice is of the same class; it adds as a tuple does."""

    items: tuple[Item, ...]
    settings: dict[str, Any]
    skipped: tuple[str, ...]
    warnings: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self._holding(self.items[index]) if isinstance(index, slice) else self.items[index]

    @keeps_warnings
    def __add__(self, other: Iterable[Item]) -> Self:
        whole, added = self._merged_with(other)
        return whole._joined((*self.items, *added))

    @keeps_warnings
    def __radd__(self, other: Iterable[Item]) -> Self:
        whole, added = self._merged_with(other)
        return whole._joined((*added, *self.items))

    @keeps_warnings
    def __mul__(self, times: int) -> Self:
        return self._joined(self.items * times)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) | {"warnings": ()} == vars(self) | {"warnings": ()}

    def __hash__(self) -> int:
        return hash(self.items)

    def take(self, rows: Iterable[int]) -> Self:
        """The records at some row numbers, with their templates and relation names.

        Args:
            rows: Row numbers from 0, in the order wanted.
        """
        return self._holding(tuple(self.items[row] for row in rows))

    def to_frame(self) -> pd.DataFrame:
        """One row per record."""
        raise NotImplementedError

    def _holding(self, items: tuple[Item, ...]) -> Self:
        """A set of these records, which keeps no text of any others: it may be stored with a result."""
        relations = {item.relation for item in items}  # type: ignore[attr-defined]
        settings = _naming_only(relations, self.settings) | {
            "subset_of": self.settings.get("subset_of", len(self))
        }
        places = tuple(message.partition(": ")[0] for message in self.skipped)
        return replace(self, items=items, settings=settings, skipped=places)  # type: ignore[type-var]

    @property
    def _source(self) -> tuple[str, str | None]:
        return str(self.settings.get("data")), self.settings.get("data_hash")

    def _joined(self, items: tuple[Item, ...]) -> Self:
        """The set that adding or multiplying gives."""
        return replace(self._holding(items), skipped=self.skipped)  # type: ignore[type-var]

    def _merged_with(self, other: Iterable[Item]) -> tuple[Self, tuple[Item, ...]]:
        """This set with the description of both sets' relations, and the other's records as they are added."""
        raise NotImplementedError

    def _with_source_of(self, other: Self) -> Self:
        """This set, whose settings and skipped rows also cover the `other`. One source's count once."""
        sources = dict.fromkeys((self._source, other._source))
        skipped = self.skipped + other.skipped if len(sources) > 1 else self.skipped or other.skipped
        shared = {name: value for name, value in self.settings.items() if other.settings.get(name) == value}
        wholes = [each.settings.get("subset_of", len(each)) for each in (self, other)]
        # Two draws from one source may hold different records.
        whole = sum(wholes) if len(sources) > 1 else max(*wholes, len({*self.items, *other.items}))
        names, hashes = (
            ", ".join(dict.fromkeys(filter(None, texts))) for texts in zip(*sources, strict=True)
        )
        settings = shared | {"data": names, "skipped_rows": len(skipped), "subset_of": whole}
        settings |= {"data_hash": hashes} if hashes else {}
        return replace(self, settings=settings, skipped=skipped)  # type: ignore[type-var]

    def _repr_html_(self) -> str:
        return preview(repr(self), self.to_frame())


def _naming_only(relations: Collection[str], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without other relations' names. Examples that were made from facts hold the facts' settings."""
    kept = dict(settings)
    if kept.get("relations"):
        kept["relations"] = [name for name in kept["relations"] if name in relations]
    if "facts" in kept:
        kept["facts"] = _naming_only(relations, kept["facts"])
    return kept


def choose_relations(present: Iterable[str], asked: Sequence[str] | None) -> list[str]:
    """The relations `asked` for, by default all that are present, without repeats."""
    known = list(dict.fromkeys(present))
    wanted = known if asked is None else list(dict.fromkeys(map(str, np.atleast_1d(asked))))
    if wanted == ["all"] and "all" not in known:
        wanted = known
    unknown = sorted(set(wanted) - set(known))
    if unknown or not wanted:
        raise RelrecallError(f"The data has no relation {unknown}. Choose from: {', '.join(known)}.")
    _require_distinct(known, wanted)
    return wanted


def sample_per_relation(items: list[Any], count: int | None, seed: int) -> list[Any]:
    """Keep `count` items of each relation, in their order. A larger count keeps a superset."""
    if count is None:
        return items
    require_count(per_relation=count)
    require_count(0, seed=seed)
    rows_by_relation = defaultdict(list)
    for row, item in enumerate(items):
        rows_by_relation[item.relation].append(row)
    kept = []
    for relation, rows in rows_by_relation.items():
        generator = np.random.default_rng([seed, xxhash.xxh32_intdigest(relation.encode())])
        kept += generator.permutation(rows)[:count].tolist()
    return [items[row] for row in sorted(kept)]


def _require_distinct(relations: list[str], wanted: list[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in relations:
        first = first_spellings.setdefault(simplified(name), name)
        if first != name and (first in wanted or name in wanted):
            raise RelrecallError(
                f"{first!r} and {name!r} would count as two relations. Spell them alike if they are one, and "
                "otherwise rename one."
            )
