# AO-CLEVr. The ranges are the grid of the paper's appendix A.1, and each prior is its choice.
name: aoclevr
data: {root: data/ao_clevr, split: "4:6", image_size: 224}
metric: {name: val_hm, goal: maximize}
budget: 30  # A number of full trainings, finalists included, or a time such as 6h.
seed: 0
resources: {gpus_per_trial: auto, concurrency: auto}

parameters:
  backbone: {value: resnet18}
  weights: {value: torchvision}
  epochs: {value: 5}
  batch_size: {value: 256}
  # From the 5:5 split on, the paper chose 1e-4: --set lr.prior=1e-4
  lr: {values: [5e-5, 1e-4, 5e-4, 1e-3], prior: 5e-4}
  weight_decay: {values: [0, 5e-5, 5e-4], prior: 5e-5}
  prototype_dim: {values: [256, 300, 512], prior: 256}
  backbone_dim: {values: [256, 300, 512], prior: 512}
  graph_layers: {values: [1, 2, 3], prior: 2}
  graph_hidden_dim: {values: [256, 512, 1024, 2048, 4096], prior: 512, when: {graph_layers: [2, 3]}}
  lambda_hsic: {values: [0, 1, 5, 10, 25, 50], prior: 10}
  lambda_clst: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
  lambda_sep: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
  # These four follow the authors' code, which beat the paper's equations on validation
  # (see reports/hsic).
  class_score: {value: pooled}
  cluster_metric: {value: score}
  hsic_bandwidth: {value: median_squared}
  graph_bias: {value: true}

# The demo trains a small network on the built-in shapes. It is merged over the rest of this file
# if no data is named and data/ao_clevr does not exist.
demo:
  data: {image_size: 64}
  budget: 14
  finalists: {top: 1, seeds: 2}
  parameters:
    backbone: {value: small}
    weights: {value: none}
    epochs: {value: 10}
    batch_size: {value: 64}
    lr: {values: [5e-4, 1e-3, 2e-3, 5e-3], prior: 2e-3}
    schedule: {value: cosine}
    augmentation: {value: flip_shift}
