"""The Prefect flows."""

from sft_core.flows.prepare import prepare_flow
from sft_core.flows.score import score_flow
from sft_core.flows.train import train_flow

__all__ = ["prepare_flow", "score_flow", "train_flow"]
