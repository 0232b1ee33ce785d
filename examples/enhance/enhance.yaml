task: enhance.py:Enhance
options:
  hidden: 128
  snr: [-5, 10]               # of the added noise, in dB
output: exp/enhance
data:
  train: data/train.csv       # written by join.py; `noisy` and `clean` are cut at the same places
  valid: data/valid.csv
  batch_size: 16
  chunk: {length: [1s, 1.5s, 2s], shift_ratio: 0.5}
  valid_chunk: {length: 2s, shift_ratio: 1.0}
train:
  epochs: 20
  optimizer: {name: adamw, lr: 1e-2}
  scheduler: {name: warmuplr, warmup_steps: 200}
  clip_norm: 5
checkpoint:
  best: [valid.si_snr_gain:max]
  nbest: [3, 5]
