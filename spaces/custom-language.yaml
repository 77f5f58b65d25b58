# For your own data, with a vision-language model. It suits data with few images of each pair, and
# lets you add labels by name without training again.
#   protoprop search --space custom-language --data labels.csv
# docs/language.md says when it helps. SigLIP is frozen, and its features are computed once.
name: custom-language
data:
  root: data/labels.csv
  image_size: 224
  # names: {Faux.Fur: faux fur}   # The text to put in prompts for labels that do not read well.
metric: {name: val_hm, goal: maximize}
budget: 20
early_terminate: {min_epochs: 5}
checkpoints: {keep: 6}
parameters:
  backbone: {value: google/siglip-base-patch16-224}
  node_features: {value: text}
  prompt: {value: "a photo of {attribute} {object}"}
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
  ema_decay: {value: 0.99}
  epochs: {value: 15}
  eval_every: {value: 2.5}
  batch_size: {value: 64}
  lambda_hsic: {value: 0}
  lr: {min: 3e-4, max: 1e-2, distribution: log_uniform_values, prior: 2e-3}
  temperature: {min: 0.1, max: 3, distribution: log_uniform_values, prior: 0.5}
  feature_dropout: {values: [0.3, 0.45, 0.6, 0.75], prior: 0.6}
  mlp_dropout: {values: [0.3, 0.5, 0.7], prior: 0.5}
  head_weight: {values: [0, 0.3, 0.6], prior: 0.3}
