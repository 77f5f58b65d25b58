# UT-Zappos with no GPU: ProtoProp on a frozen DINOv2, whose features are computed once.
# reports/ut-zappos has the results, and how the default configuration and the ranges were chosen.
name: utzappos-laptop
# 168 px is more than the photographs' 136 × 102, which gives finer patches.
data: {root: data/ut-zap50k, image_size: 168}
metric: {name: val_auc, goal: maximize}
budget: 48
seed: 0
early_terminate: {type: asha, min_epochs: 3}  # An earlier rung favours too little dropout.
finalists: {top: 4, seeds: 3}
checkpoints: {keep: 6}  # Each candidate can then be a member of the final model.

parameters:
  known_pairs: {value: listed}  # This is the papers' closed world. For the open world, use all.
  backbone: {value: facebook/dinov2-small}
  freeze: {value: all}
  patch_grid: {value: 3}
  pooling: {value: token_mean_max}
  pooled_blocks: {value: 3}
  image_mlp: {value: true}
  prototype_dim: {value: 64}
  graph_hidden_dim: {value: 256}
  softmax_pairs: {value: seen}
  optimizer: {value: adamw}
  weight_decay: {value: 0.01}
  schedule: {value: cosine}
  epochs: {value: 10}
  batch_size: {value: 128}
  eval_every: {value: 1}
  lr: {min: 1e-3, max: 1e-2, distribution: log_uniform_values, prior: 3e-3}
  temperature: {min: 0.05, max: 1, distribution: log_uniform_values, prior: 0.3}
  feature_dropout: {values: [0.3, 0.45, 0.6], prior: 0.3}
  mlp_dropout: {values: [0.3, 0.5], prior: 0.3}
  ema_decay: {values: [0.99, 0.997], prior: 0.997}
  head_weight: {values: [0, 0.3, 0.6, 1], prior: 0.3}
  graph_layers: {values: [1, 2], prior: 2}
  graph_activation: {values: [none, relu], prior: none, when: {graph_layers: [2]}}
  lambda_hsic: {values: [0, 1, 10], prior: 0}
