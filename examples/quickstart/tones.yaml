# Run generate.py first: it writes data/.
task: tones.py:Tones
options: {bins: 128, hidden: 64}
output: ../../exp/quickstart
data:
  train: data/train.parquet
  valid: data/valid.parquet
  batch_size: 128
  chunk: {length: 512, shift_ratio: 0.5}
train:
  epochs: 8
  optimizer: {name: adamw, lr: 1e-2}  # at this rate the weights keep jittering; an average evens that out
  scheduler: {name: warmuplr, warmup_steps: 270}
checkpoint:
  nbest: [3]
cluster:
  workers: 2
