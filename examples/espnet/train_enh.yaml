# A small Conv-TasNet in ESPnet2's layout. `task` is the only key that ESPnet would not know.
# Each data directory holds wav.scp (the mixtures) and spk1.scp (the clean speech).
task: enhance.py:Enhance

output_dir: exp/enh
train_data_path_and_name_and_type:
- [dump/raw/train/wav.scp, speech_mix, sound]
- [dump/raw/train/spk1.scp, speech_ref1, sound]
valid_data_path_and_name_and_type:
- [dump/raw/valid/wav.scp, speech_mix, sound]
- [dump/raw/valid/spk1.scp, speech_ref1, sound]

iterator_type: chunk
chunk_length: 4000
batch_size: 8
max_epoch: 4
patience: 4
optim: adam
optim_conf:
  lr: 1.0e-03
scheduler: reducelronplateau
scheduler_conf:
  mode: min
  factor: 0.5
  patience: 1
best_model_criterion:
- [valid, loss, min]
keep_nbest_models: 2

init: xavier_uniform
model_conf: {stft_consistency: false}
encoder: conv
encoder_conf: {channel: 32, kernel_size: 16, stride: 8}
decoder: conv
decoder_conf: {channel: 32, kernel_size: 16, stride: 8}
separator: tcn
separator_conf: {num_spk: 1, layer: 2, stack: 1, bottleneck_dim: 16, hidden_dim: 32, kernel: 3}
criterions:
- name: si_snr
  conf: {eps: 1.0e-07}
  wrapper: fixed_order
  wrapper_conf: {weight: 1.0}
