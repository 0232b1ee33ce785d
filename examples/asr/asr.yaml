task: asr.py:Recogniser
output: ../../exp/asr
data:
  train: ../../exp/asr_data/train.jsonl
  valid:
    - {path: ../../exp/asr_data/clean.jsonl, name: clean}
    - {path: ../../exp/asr_data/noisy.jsonl, name: noisy}
  batch_length: 40s
  varying_lengths: true  # the number of tokens does not follow from the length of the speech
  statistics: [feats]
train:
  epochs: 12
  clip_norm: 5
  optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.05}
  scheduler: {name: warmuplr, warmup_steps: 100}
predict: {}
checkpoint:
  best: valid.wer:min
  nbest: [3]
  keep: all
  search: true
hooks: [step_average]
cluster:
  workers: 2
