# The paper's ranges with the small backbone. It starts from scratch, so the rates are higher.
name: set-cards
data:
  root: data/set-cards/labels.csv
  image_size: 64
  copies: identical
  unseen_pairs: same
  split_method: balanced
run_cap: 24
finalists: {top: 3, seeds: 5}
parameters:
  backbone: {value: small}
  weights: {value: none}
  epochs: {value: 30}
  batch_size: {value: 64}
  lr: {values: [5e-4, 1e-3, 2e-3, 5e-3], prior: 2e-3}
  weight_decay: {values: [0, 5e-5, 5e-4], prior: 5e-5}
  prototype_dim: {values: [256, 300, 512], prior: 256}
  backbone_dim: {values: [256, 300, 512], prior: 512}
  graph_layers: {values: [1, 2, 3], prior: 2}
  graph_hidden_dim: {values: [256, 512, 1024, 2048, 4096], prior: 512, when: {graph_layers: [2, 3]}}
  lambda_hsic: {values: [0, 1, 5, 10, 25, 50], prior: 10}
  lambda_clst: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
  lambda_sep: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
