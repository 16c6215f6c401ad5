"""Which objective a run has, from its settings and the kind of its dataset."""

from typing import Any, Literal

from sft_core.config.training import Training
from sft_core.data.examples import Kind
from sft_core.errors import SftError
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.objectives import Objective
from sft_core.train.objectives.distill import Distill
from sft_core.train.objectives.partners import Partners
from sft_core.train.objectives.preference import Dpo, Kto
from sft_core.train.objectives.sft import SFT

ObjectiveName = Literal["sft", "dpo", "kto", "distill"]
_OF_KIND: dict[Kind, ObjectiveName] = {"sft": "sft", "pairs": "dpo", "labelled": "kto"}
_OF_PREFERENCES = ("beta", "sft_weight", "length_normalized")


def objective_name(settings: Training, kind: Kind) -> ObjectiveName:
    """Stops if the settings ask for what the dataset cannot give."""
    asked = settings.objective
    if settings.teacher and kind != "sft":
        raise SftError(
            f"A teacher needs a dataset of kind sft, and this one is of kind {kind}. "
            "Run `sft prepare` without --kind, or leave the teacher out."
        )
    changed = [name for name in _OF_PREFERENCES if getattr(settings, name) != Training.model_fields[name].default]
    if changed and asked == "sft":
        raise SftError(f"{changed[0]} is a setting of DPO and KTO, and the objective is sft. Leave out one of them.")
    if asked in ("auto", "distill"):
        if changed and kind == "sft":
            raise SftError(
                f"{changed[0]} is a setting of DPO and KTO, and this dataset has no preferences. Run `sft prepare` "
                f"with --kind pairs or --kind labelled, or leave {changed[0]} out."
            )
        return "distill" if settings.teacher else _OF_KIND[kind]
    if asked != _OF_KIND[kind] and (asked, kind) != ("sft", "pairs"):
        needed = next(needed for needed, name in _OF_KIND.items() if name == asked)
        raise SftError(
            f"The objective {asked} needs a dataset of kind {needed}, and this one is of kind {kind}. "
            f"Run `sft prepare` with --kind {needed}, or leave the objective out."
        )
    return asked


def make_objective(settings: Training, store: Store, manifest: Manifest, ranks: Ranks, longest: int) -> Objective:
    """`longest` is the most tokens that the model takes in a row. All ranks call this together."""
    name = objective_name(settings, manifest.kind)
    options: dict[str, Any] = {option: getattr(settings, option) for option in _OF_PREFERENCES}
    if name == "kto":
        partners = ranks.from_first(Partners.read(store, manifest, longest) if ranks.is_first else None)
        assert partners
        return Kto(partners=partners, **options)
    if name == "distill":
        return Distill(settings.teacher_weight)
    return Dpo(**options) if name == "dpo" else SFT
