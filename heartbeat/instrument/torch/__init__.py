"""The adapter for torch, and what the adapters of the frameworks built on it share."""

from heartbeat.instrument.torch.adapter import TorchAdapter

__all__ = ["TorchAdapter"]
