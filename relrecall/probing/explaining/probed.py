"""What a result must keep in order to read its model again."""

from dataclasses import dataclass, field
from typing import Any

from relrecall.models.recognition import ModelLink
from relrecall.network.running.tokenizer import Bos
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.prompts import Position, Wording
from relrecall.probing.activations.recall import Recall, relation_names_of, wording_of
from relrecall.results.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Probed(Result):
    """A result that can read new sentences as it read its own.

    Attributes:
        feature: The feature that it reads, such as "z".
        layout: What surrounded each sentence, as `extract` takes it.
        position: Where each was read.
        bos: What opened each prompt, as `extract` takes it.
        relation_names: A readable name for each relation that has one.
    """

    feature: FeatureName
    layout: str
    position: Position
    bos: Bos
    relation_names: dict[str, str]
    _link: ModelLink = field(default_factory=ModelLink)

    @property
    def wording(self) -> Wording:
        """Its `layout`, `position` and `bos` together."""
        return Wording(self.layout, self.position, self.bos)


def probed_fields(recall: Recall, feature: str) -> dict[str, Any]:
    return {"feature": feature, "relation_names": relation_names_of(recall), **vars(wording_of(recall))}
