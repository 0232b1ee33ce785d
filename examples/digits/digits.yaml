# The Free Spoken Digit Dataset: clips named {digit}_{speaker}_{index}.wav.
# Indices 0 to 4 are its official test split, so neither filter below takes them.
task: digits.py:Digits
options: {channels: 64}
output: ../../exp/digits
data:
  train: {path: recordings, ids: '_[1-4][0-9]$'}
  valid: {path: recordings, ids: '_[5-9]$'}
  batch_size: 64
  chunk: {length: 5000, shift_ratio: 0.5, short: pad}
  valid_chunk: whole
train:
  epochs: 12
  optimizer: {name: adamw, lr: 4e-3, weight_decay: 0.05}
  scheduler: {name: warmuplr, warmup_steps: 60}
checkpoint:
  best: [valid.loss:min, valid.acc:max]
  nbest: [3, 5]
  keep: all
  search: true
  refresh_batchnorm: 10
cluster:
  workers: 2
