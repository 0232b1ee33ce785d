"""The built-in hooks, and the bases for your own."""

from raytrain.hooks.checkpoint import Checkpoint
from raytrain.hooks.console import Console
from raytrain.hooks.history import History
from raytrain.loop.hook import Hook, Priority
from raytrain.loop.logger import LoggerHook

__all__ = ["Checkpoint", "Console", "History", "Hook", "LoggerHook", "Priority"]
