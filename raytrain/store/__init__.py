"""The run folder: names, atomic writes, checkpoints and the lock. Torch is imported only where tensors are touched."""
