# Eight trials, the first with the settings of digits.yaml. ASHA stops those that lag after epochs 2 and 6.
base: digits.yaml
output: ../../exp/digits_sweep
checkpoint:
  search: false  # it would take longer than the trials; `raytrain average TRIAL --search` does the winner's
cluster:
  workers: 0  # the model is small, so each trial trains in its own process, on one core
sweep:
  by: valid.loss:min
  scheduler: {name: asha, grace_period: 2, reduction_factor: 3}
  space:
    train.optimizer.lr: {grid: [4e-3, 8e-3, 2e-3, 1e-3]}
    train.optimizer.weight_decay: {grid: [0.05, 0.005]}
