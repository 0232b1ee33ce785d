"""What makes a run repeat: derived seeds, a fixed thread count and deterministic kernels."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from raytrain.config.train import TrainConfig
from raytrain.errors import InputError


def reseed(seed: int, device: torch.device) -> None:
    """Seeds the generators themselves: `torch.manual_seed` takes fifteen times as long."""
    torch.default_generator.manual_seed(seed)
    if (kind := device.type) == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif kind != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


@contextmanager
def numerics(train: TrainConfig, threads_before: int | None = None) -> Iterator[None]:
    """Torch's global settings for one run. They are put back, because the process may be the user's own."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(train.threads or (1 if train.exact else threads_before or threads))
    if train.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, lacks, _ = str(error).partition(" does not have a deterministic implementation")
        if not (train.exact and lacks):
            raise
        example = "ctc_loss(log_probs.cpu(), targets.cpu(), ...)" if "ctc" in operation else "operation(x.cpu())"
        raise InputError(
            f"train.exact needs deterministic kernels, and torch has none for {operation}. On a GPU, move that one "
            f"call to the CPU, as in {example}.to(device); otherwise set train.exact to false"
        ) from error
    finally:
        torch.set_num_threads(threads)
        if train.exact:
            torch.backends.cudnn.benchmark = benchmark
            torch.use_deterministic_algorithms(deterministic)
