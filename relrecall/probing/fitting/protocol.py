"""What a probe's options are where they are left out: relrecall's own, or the paper's."""

from typing import Literal, NamedTuple

from relrecall.errors import require_choice
from relrecall.options.probing import PROTOCOLS, SELECTED_FEATURES
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.fitting.method import Method, ProbeName
from relrecall.probing.fitting.ranking import Ties

ProtocolName = Literal["default", "paper"]


class Choices(NamedTuple):
    """A probe's options as they were given. None leaves one to the protocol."""

    protocol: ProtocolName
    feature: FeatureName | None
    probe: ProbeName | None
    n_features: int | None
    ties: Ties | None
    keep_duplicates: bool | None

    def settled(self, *, by_relation: bool = False) -> tuple[FeatureName, Method]:
        """Return the feature and the method. The paper keeps duplicates in its analyses `by_relation` alone."""
        require_choice("protocol", self.protocol, PROTOCOLS)
        is_papers = self.protocol == "paper"
        # Only `z` is sure to be small enough to read whole: `att_h` has 4 million numbers on an 8B model.
        selects = self.feature not in (None, "z") or (self.n_features, self.ties) != (None, None)
        own: ProbeName = "focus" if selects or self.keep_duplicates else "dense-focus"
        method = Method(
            self.probe or ("adam" if is_papers else own),
            SELECTED_FEATURES if self.n_features is None else self.n_features,
            self.ties or ("index" if is_papers else "effect"),
            is_papers and by_relation if self.keep_duplicates is None else self.keep_duplicates,
        )
        return self.feature or ("att_h" if method.n_ranked or is_papers else "z"), method
