"""Support for torch.distributed.checkpoint."""
