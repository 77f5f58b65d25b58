# The paper's Table 1 on a CPU: every method on a frozen ResNet-18, which is the paper's backbone.
#   protoprop compare --space utzappos-compare --set word_vectors=fasttext.vec --out runs/table \
#     --models protoprop,independent,le_plus,attop,tmn,symnet,causal,compcos,cge_full
# Without word_vectors, the baselines learn their own. The papers train for hundreds of epochs, so
# here the learning rates are higher and some layers narrower. docs/baselines.md lists the rest.
name: utzappos-compare
data: {root: data/ut-zap50k, image_size: 224}  # Images stay whole; the papers crop the centre.
metric: {name: val_auc, goal: maximize}
budget: 6
seed: 0
early_terminate: {type: asha, min_epochs: 3}
finalists: {seeds: 3}

parameters:
  known_pairs: {value: listed}  # This is the papers' closed world. For the open world, use all.
  backbone: {value: microsoft/resnet-18}
  freeze: {value: all}
  patch_grid: {value: 3}  # Only ProtoProp reads patches, but this way all share one feature cache.
  schedule: {value: cosine}
  epochs: {value: 12}
  eval_every: {value: 1}
  batch_size: {value: 256}
  lr: {min: 5e-4, max: 8e-3, distribution: log_uniform_values, prior: 2e-3}
  weight_decay: {values: [0, 5e-5, 5e-4], prior: 5e-5}

models:
  protoprop:
    parameters:
      prototype_dim: {value: 64}
      graph_hidden_dim: {value: 256}
      softmax_pairs: {values: [all, seen], prior: seen}
      lambda_hsic: {values: [0, 1, 10], prior: 10}
  independent:
    parameters:
      label_smoothing: {values: [0, 0.1], prior: 0}
  le_plus:
    parameters:
      baseline_hidden_dim: {value: 300}
      triplet_margin: {values: [0.25, 0.5, 1], prior: 0.5}
  attop:
    parameters:
      batch_size: {value: 512}
      attop_auxiliary: {values: [0.1, 1, 10], prior: 1}
      attop_inverse: {values: [0.1, 1], prior: 1}
      attop_commutative: {values: [0.1, 1], prior: 1}
  tmn:
    parameters:
      tmn_modules: {value: 12}
      tmn_negatives: {value: 40}
  symnet:
    parameters:
      baseline_dim: {value: 128}
      baseline_hidden_dim: {value: 128}
      symnet_triplet: {values: [0.5, 1], prior: 0.5}
      symnet_sharpness: {values: [1, 2, 4, 8], prior: 4}
  causal:
    parameters:
      baseline_dim: {value: 150}
      baseline_hidden_dim: {value: 150}
      causal_independence: {values: [0, 0.1, 1, 10], prior: 1}
      causal_invertibility: {values: [0.1, 1], prior: 1}
  compcos:
    parameters:
      compcos_temperature: {values: [0.02, 0.05, 0.1], prior: 0.02}
  cge_full:
    parameters:
      baseline_hidden_dim: {value: 512}
      baseline_dropout: {values: [0.3, 0.5], prior: 0.5}
