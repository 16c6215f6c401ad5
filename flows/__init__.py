"""The Prefect flows."""

from sft_core.flows.prepare import prepare_flow
from sft_core.flows.train import train_flow

__all__ = ["prepare_flow", "train_flow"]
