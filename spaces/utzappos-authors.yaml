# UT-Zappos, in the one configuration that the authors released with their code. Nothing is searched:
# the five seeds give the error bars. reports/ut-zappos has our result beside the paper's.
name: utzappos-authors
data: {root: data/ut-zap50k, image_size: 224, crop: center}
metric: {name: val_hm, goal: maximize}
run_cap: 1
seed: 0
early_terminate: {type: none}
validation: {folds: 0}
finalists: {top: 1, seeds: 5}
resources: {gpus_per_trial: auto, concurrency: auto}

parameters:
  known_pairs: {value: listed}
  backbone: {value: resnet18}
  weights: {value: torchvision}
  epochs: {value: 35}
  eval_every: {value: 1}
  batch_size: {value: 128}
  drop_last: {value: false}
  augmentation: {value: crop}
  precision: {value: float32}
  lr: {value: 5e-5}
  weight_decay: {value: 5e-5}
  prototype_dim: {value: 256}
  backbone_dim: {value: 512}
  graph_layers: {value: 2}
  graph_hidden_dim: {value: 512}
  lambda_hsic: {value: 10}
  lambda_clst: {value: 0.01}
  lambda_sep: {value: 0.01}

  # In these settings, their code differs from the paper's equations.
  class_score: {value: pooled}
  cluster_metric: {value: score}
  hsic_bandwidth: {value: median_squared}
  graph_bias: {value: true}
  graph_primitive_edges: {value: false}  # Their script for error bars turns these on.
