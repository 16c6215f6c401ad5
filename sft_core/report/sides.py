"""The sequences in which a row is shown: itself, or the two sides of a pair."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from sft_core.data.examples import REQUIRED
from sft_core.data.rows import IGNORED, Row

_WEIGHTS_LISTED = 6


@dataclass(frozen=True)
class Side:
    name: str
    """Chosen, rejected, desirable or undesirable. Empty for a row that is just to be learnt."""
    row: Row
    """Its `input_ids` and `labels`, and any `loss_weights` and `images`."""
    shared: int = 0
    """For a rejected side: how many of its first tokens are history that the chosen side has shown."""

    def __len__(self) -> int:
        return len(self.row["labels"])

    @property
    def weights(self) -> list[float]:
        """That of each run of trained tokens with one weight, in their order."""
        if "loss_weights" not in self.row:
            return [1.0]
        return [weight for weight, _ in groupby(self.row["loss_weights"][self.row["labels"] != IGNORED].tolist())]

    @property
    def weights_in_words(self) -> str:
        weights = self.weights
        if len(weights) > _WEIGHTS_LISTED:
            return f"{min(weights):g} to {max(weights):g}"
        return " then ".join(f"{weight:g}" for weight in weights)

    @property
    def caption(self) -> str:
        parts = [f"{len(self):,} tokens", f"{np.count_nonzero(self.row['labels'] != IGNORED):,} trained"]
        if images := len(self.row.get("images", ())):
            parts.append(f"{images:,} image{'s' * (images > 1)}")
        if self.weights != [1]:
            parts.append(f"{'weight' if len(self.weights) == 1 else 'weights'} {self.weights_in_words}")
        return " · ".join(filter(None, [self.name, ", ".join(parts)]))


def sides_of(row: Row) -> list[Side]:
    own = {name: row[name] for name in (*REQUIRED, "loss_weights", "images") if name in row}
    if "desirable" in row:
        return [Side("desirable" if row["desirable"] else "undesirable", own)]
    if "rejected_input_ids" not in row:
        return [Side("", own)]
    rejected = {name: row[f"rejected_{name}"] for name in REQUIRED}
    most = min(len(own["labels"]), len(rejected["labels"]))
    is_history = (own["input_ids"][:most] == rejected["input_ids"][:most]) & (rejected["labels"][:most] == IGNORED)
    return [Side("chosen", own), Side("rejected", rejected, shared=int(np.append(is_history, False).argmin()))]
