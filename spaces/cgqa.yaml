# C-GQA. The paper gives no ranges or choices for it, so these are the ones for UT-Zappos.
name: cgqa
# The papers' centre crop cuts off the edges of an image, which `crop: whole` keeps.
data: {root: data/cgqa, image_size: 224, crop: center}
metric: {name: val_hm, goal: maximize}
budget: 30  # A number of full trainings, finalists included, or a time such as 6h.
seed: 0
resources: {gpus_per_trial: auto, concurrency: auto}

parameters:
  known_pairs: {value: listed}  # This is the papers' closed world. For the open world, use all.
  backbone: {value: resnet18}
  weights: {value: torchvision}
  epochs: {value: 10}
  batch_size: {value: 128}
  augmentation: {value: crop}
  lr: {values: [5e-5, 5e-4, 5e-3], prior: 5e-5}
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
