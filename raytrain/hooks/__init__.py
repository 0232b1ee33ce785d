"""The built-in hooks, and the bases for your own."""

from raytrain.hooks.checkpoint import Checkpoint
from raytrain.hooks.console import Console
from raytrain.hooks.early_stop import EarlyStop
from raytrain.hooks.ema import EMA
from raytrain.hooks.history import History
from raytrain.hooks.jsonl import JsonLines
from raytrain.hooks.mlflow import MLflow
from raytrain.hooks.periodic_average import PeriodicAverage
from raytrain.hooks.profiler import Profiler
from raytrain.hooks.step_average import StepAverage
from raytrain.hooks.tensorboard import TensorBoard
from raytrain.hooks.wandb import WandB
from raytrain.loop.hook import Hook, Priority
from raytrain.loop.logger import LoggerHook

__all__ = [
    "EMA",
    "Checkpoint",
    "Console",
    "EarlyStop",
    "History",
    "Hook",
    "JsonLines",
    "LoggerHook",
    "MLflow",
    "PeriodicAverage",
    "Priority",
    "Profiler",
    "StepAverage",
    "TensorBoard",
    "WandB",
]
