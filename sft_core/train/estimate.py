"""A dry run: the steps, the tokens and the memory of a run, without loading any weights."""

import contextlib
import itertools

import psutil

from sft_core.config.training import Training
from sft_core.data.results import Estimate
from sft_core.train.batching import BatchLayout, microbatches
from sft_core.train.distributed import Ranks
from sft_core.train.job import Job, describe_choices, plan_job

_STEPS_READ = 200


def estimate(url: str, version: str | None, settings: Training) -> Estimate:
    job = plan_job(url, version, settings, Ranks(count=settings.nproc), dry_run=True)
    memory, choices = job.choose(job.expected_paths)
    paths, plan = job.expected_paths, choices.plan
    tree_tokens = max(plan.microbatch_tokens, plan.tree_tokens) if paths.share_prefixes else None
    layout = BatchLayout(paths.supports_packing, plan.microbatch_tokens, settings.batch_size, tree_tokens=tree_tokens)
    first, later = _largest_passes(job, layout, memory.largest_pass(plan))
    # The optimizer has no state until the end of the first step, which tells in a run of a few steps.
    moments = [memory.parts(choices.plan, first) | {"optimizer": 0}, memory.parts(choices.plan, later)]
    parts = max(moments, key=lambda moment: sum(moment.values()))
    if job.ranks.device.type == "cpu":
        parts["program"] = psutil.Process().memory_info().rss
        if settings.checkpoint_every < job.data.steps:  # A copy, while it is written.
            parts["checkpoint"] = 3 * memory.size.trained * memory.master_dtype.itemsize // settings.nproc
    counts, epochs = job.data.manifest.splits["train"], job.data.epochs
    if job.data.manifest.kind == "pairs" and job.objective == "sft":  # The counts are of both sides.
        epochs /= 2
    return Estimate(
        dataset_version=job.data.manifest.version,
        steps=job.data.steps,
        processes=settings.nproc,
        tokens=round(counts.tokens * epochs),
        trained_tokens=round(counts.trained_tokens * epochs),
        device=job.ranks.device.type,
        memory_bytes=sum(parts.values()),
        memory_parts=parts,
        chosen=job.chosen(choices),
        notes=[*job.notes, describe_choices(job.chosen(choices))],
    )


def _largest_passes(job: Job, layout: BatchLayout, largest: int) -> tuple[int, int]:
    """In tokens: of the first step, and of the later ones. A long run, or another rank, may meet any."""
    sizes = []
    with contextlib.closing(iter(job.data.train)) as loader:
        for items in itertools.islice(loader, min(job.data.steps, _STEPS_READ)):
            sizes.append(max(each.input_ids.numel() for each in microbatches(items, layout)))
    first, *later = sizes
    if job.data.steps > len(sizes) or job.ranks.count > 1:
        later.append(largest)
    return first, max(later, default=0)
