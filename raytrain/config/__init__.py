"""The config: its schema, and how it is read. Nothing here imports torch, NumPy or Arrow, so errors come at once."""

from raytrain.config.chunk import ChunkConfig
from raytrain.config.criterion import Criterion
from raytrain.config.data import DataConfig
from raytrain.config.schema import Config
from raytrain.config.source import Source

__all__ = ["ChunkConfig", "Config", "Criterion", "DataConfig", "Source"]
