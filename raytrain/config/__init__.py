"""The config: its schema, and how it is read. Nothing here imports torch, NumPy or Arrow, so errors come at once."""

from raytrain.config.criterion import Criterion
from raytrain.config.data import ChunkConfig, DataConfig, Source
from raytrain.config.schema import Config

__all__ = ["ChunkConfig", "Config", "Criterion", "DataConfig", "Source"]
