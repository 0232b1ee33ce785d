# yaml-language-server: $schema=config.schema.json
# Paths are relative to this file. Any key can be changed for one run: raytrain train config.yaml -o train.epochs=20
task: task.py:Sounds
options:                      # the task's own settings
  labels: [hum, beeps, siren, chirps]
  channels: 8
output: exp/sounds            # the same command again resumes the run in this folder

data:
  train: data/train.csv       # or Parquet, JSON lines, a Kaldi data directory, a folder of audio
  valid: data/valid.csv
  batch_size: 16              # chunks per optimizer step, over all workers together
  chunk:
    length: 0.5s              # or samples (4000), a list (3000,4000) or a range (3000-4000)
    shift_ratio: 1.0          # 0.5 makes chunks overlap by half

train:
  epochs: 15
  optimizer: {name: adamw, lr: 2e-2}
  scheduler: {name: warmuplr, warmup_steps: 300}

checkpoint:
  best: [valid.loss:min]      # what ranks the epochs
  nbest: [3]                  # the 3 best are averaged into valid.loss.ave.pth
  search: true                # other averages are tried too, and the best becomes valid.loss.search.pth
  keep: all                   # every epoch's weights, for the search; nbest keeps only the best

hooks: [step_average]         # lets the search also try means over all steps of some epochs

cluster:
  workers: auto               # one per GPU, else 1. 0 trains in this process, without Ray, where breakpoints work
