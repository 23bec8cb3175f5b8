"""What examples and facts share: acting as a sequence, and being chosen by relation."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import xxhash

from relrecall.errors import RelrecallError, require_count, warn
from relrecall.views.markup import preview

Item = TypeVar("Item")


class Records(Sequence[Item]):
    """Base of `Examples` and `Facts`. A slice is of the same class; it adds and compares as a tuple does."""

    items: tuple[Item, ...]
    settings: dict[str, Any]
    skipped: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self._holding(self.items[index]) if isinstance(index, slice) else self.items[index]

    def __add__(self, other: Iterable[Item]) -> Self:
        whole, added = self._merged_with(other)
        return whole._joined((*self.items, *added))

    def __radd__(self, other: Iterable[Item]) -> Self:
        whole, added = self._merged_with(other)
        return whole._joined((*added, *self.items))

    def __mul__(self, times: int) -> Self:
        return self._joined(self.items * times)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple):
            return self.items == other
        return type(other) is type(self) and vars(other) == vars(self)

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
        whole = self.settings.get("subset_of", len(self))
        return replace(self, items=items, settings=self.settings | {"subset_of": whole})  # type: ignore[type-var]

    def _joined(self, items: tuple[Item, ...]) -> Self:
        """The set that adding or multiplying gives."""
        return self._holding(items)

    def _merged_with(self, other: Iterable[Item]) -> tuple[Self, tuple[Item, ...]]:
        """This set with the description of both sets' relations, and the other's records as they are added."""
        raise NotImplementedError

    def _with_source_of(self, other: Self) -> Self:
        """This set, whose settings and skipped rows also cover the `other`. One source's count once."""
        sources = dict.fromkeys(str(each.settings.get("data")) for each in (self, other))
        skipped = self.skipped + tuple(
            row for row in other.skipped if len(sources) > 1 or row not in self.skipped
        )
        shared = {name: value for name, value in self.settings.items() if other.settings.get(name) == value}
        wholes = [each.settings.get("subset_of", len(each)) for each in (self, other)]
        # Sources of one name may be one set, or two that were in memory.
        whole = sum(wholes) if len(sources) > 1 else max(*wholes, len({*self.items, *other.items}))
        settings = shared | {"data": ", ".join(sources), "skipped_rows": len(skipped), "subset_of": whole}
        return replace(self, settings=settings, skipped=skipped)  # type: ignore[type-var]

    def _repr_html_(self) -> str:
        return preview(repr(self), self.to_frame())


def choose_relations(present: Iterable[str], asked: Sequence[str] | None) -> list[str]:
    """The relations `asked` for, by default all that are present, without repeats."""
    known = list(dict.fromkeys(present))
    _warn_of_near_matches(known)
    wanted = known if asked is None else list(dict.fromkeys(map(str, np.atleast_1d(asked))))
    if wanted == ["all"] and "all" not in known:
        return known
    unknown = sorted(set(wanted) - set(known))
    if unknown or not wanted:
        raise RelrecallError(f"The data has no relation {unknown}. Choose from: {', '.join(known)}.")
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


def _warn_of_near_matches(relations: list[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in relations:
        simplified = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := first_spellings.setdefault(simplified, name)) != name:
            warn(f"{first!r} and {name!r} count as two relations. If they are one, spell them alike.")
