"""The digits example as one would write it for torchrun: DDP and a DataLoader. Prints when each epoch ends."""

import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from examples.digits.digits import Digits

WIDTH, BATCH_SIZE = 5000, 64


class Clips(Dataset):
    """One chunk of each clip in training; whole clips, by length, in validation."""

    def __init__(self, folder: Path, ids: str, training: bool) -> None:
        files = [file for file in sorted(folder.glob("*.wav")) if re.search(ids, file.stem)]
        self.files = files if training else sorted(files, key=lambda file: file.stat().st_size)
        self.training = training

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, at: int) -> tuple[torch.Tensor, int, int]:
        speech = soundfile.read(self.files[at], dtype="float32")[0]
        length = len(speech)
        if self.training:
            start, length = np.random.randint(max(length - WIDTH, 0) + 1), min(length, WIDTH)
            speech = np.pad(speech[start : start + WIDTH], (0, WIDTH - length))
        return torch.from_numpy(speech), length, int(self.files[at].name[0])


def collate(items: list[tuple[torch.Tensor, int, int]]) -> dict[str, torch.Tensor]:
    speech, lengths, labels = zip(*items, strict=True)
    padded = torch.nn.utils.rnn.pad_sequence(list(speech), batch_first=True)
    return {"speech": padded, "speech_lengths": torch.tensor(lengths), "label": torch.tensor(labels)}


def main(folder: str, output: str, epochs: str, readers: str) -> None:
    dist.init_process_group("gloo")
    task = Digits()
    model = torch.nn.parallel.DistributedDataParallel(task.build_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, weight_decay=0.05)
    train, valid = (
        DataLoader(
            clips := Clips(Path(folder), ids, training),
            BATCH_SIZE // dist.get_world_size(),
            sampler=DistributedSampler(clips, shuffle=training),
            collate_fn=collate,
            drop_last=training,
            num_workers=int(readers),
            persistent_workers=int(readers) > 0,
        )
        for ids, training in (("_[1-4][0-9]$", True), ("_[5-9]$", False))
    )
    for epoch in range(int(epochs)):
        train.sampler.set_epoch(epoch)
        model.train()
        for batch in train:
            optimizer.zero_grad()
            task.step(model, batch)[0].backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            dist.all_reduce(sum(task.step(model, batch)[0] for batch in valid))
        if dist.get_rank() == 0:
            torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, output)
            print(time.time(), flush=True)
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # gloo's threads now and then abort an interpreter that is shutting down
