"""Lets the record stages judge the evidence of each whole source, once all its partitions are encoded."""

from dataclasses import dataclass, replace

from sft_core.pipeline.accounts import findings
from sft_core.pipeline.encoded import EncodedPartition, read_partitions
from sft_core.pipeline.inputs import Inputs
from sft_core.pipeline.plan import Plan


@dataclass(frozen=True)
class Review:
    partitions: list[EncodedPartition]
    revised: Inputs | None
    """The inputs to plan again, if a source is to be read in another way."""


def review(inputs: Inputs, plan: Plan) -> Review:
    """Reads the encoded partitions, and judges them. Raises AmbiguousError where no reading is sure."""
    partitions = read_partitions(plan)
    sources = [source.revised(findings(partitions, number)) for number, source in enumerate(inputs.setup.sources)]
    if all(new is old for new, old in zip(sources, inputs.setup.sources, strict=True)):
        return Review(partitions, None)
    return Review(partitions, replace(inputs, setup=replace(inputs.setup, sources=sources)))
