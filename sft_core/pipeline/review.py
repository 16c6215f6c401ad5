"""Lets the record stages judge the evidence of each whole source, once all its partitions are encoded."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sft_core.data.ledger import Ledger
from sft_core.pipeline.inputs import Inputs
from sft_core.pipeline.plan import IO_THREADS, Plan
from sft_core.store.cache import CacheEntry, read_entry


def review(inputs: Inputs, plan: Plan) -> Inputs | None:
    """The inputs to plan again, if a source is to be read in another way. Raises AmbiguousError where none is sure."""
    sources = []
    with ThreadPoolExecutor(IO_THREADS) as threads:
        for number, source in enumerate(inputs.setup.sources):
            keys = [str(part.key) for file in plan.files if file.source == number for part in file.partitions]
            totals = Ledger()
            for entry in threads.map(lambda key: read_entry(plan.setup.store, key, CacheEntry), keys):
                totals.add(entry.ledger)
            sources.append(source.revised(totals))
    if all(new is old for new, old in zip(sources, inputs.setup.sources, strict=True)):
        return None
    return replace(inputs, setup=replace(inputs.setup, sources=sources))
