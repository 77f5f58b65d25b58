# Our best result on UT-Zappos with no GPU: an ensemble over two frozen backbones and two methods.
# Other learning rates and regularisers gained nothing on validation or on pair folds, while diverse
# members did, so the grid lists the members. reports/language has the results, and what else was
# tried.
name: utzappos-best
data: {root: data/ut-zap50k, image_size: 160}
metric: {name: val_auc, goal: maximize}
sampler: grid
seed: 0
early_terminate: {type: none}
finalists: {top: 1, seeds: 3}
validation: {folds: 5}
checkpoints: {keep: 6}  # Every point of the grid can then be a member of the final model.

parameters:
  backbone:
    values: [google/siglip-base-patch16-224, facebook/dinov2-small]
    prior: google/siglip-base-patch16-224
  model: {values: [protoprop, compcos], prior: protoprop}
  node_features:
    values: [prototypes, text]
    prior: prototypes
    when: {backbone: [google/siglip-base-patch16-224]}
  freeze: {value: all}
  patch_grid: {value: 3}
  pooling: {value: token_mean_max}
  pooled_blocks: {value: 3}
  image_mlp: {value: true}
  feature_dropout: {value: 0.3}
  mlp_dropout: {value: 0.3}
  prototype_dim: {value: 64}
  graph_hidden_dim: {value: 256}
  temperature: {value: 0.3}
  head_weight: {value: 0.3}
  softmax_pairs: {value: seen}
  lambda_hsic: {value: 0}
  optimizer: {value: adamw}
  lr: {value: 3e-3}
  weight_decay: {value: 0.01}
  schedule: {value: cosine}
  ema_decay: {value: 0.995}
  epochs: {value: 6}
  batch_size: {value: 128}
  eval_every: {value: 2}
