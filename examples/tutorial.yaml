name: tutorial              # the run goes to runs/tutorial
data: {image_size: 96, unseen: 0.25}
budget: 14                  # full trainings; or a time, such as 30m
parameters:
  backbone: {value: microsoft/resnet-18}
  freeze: {value: all}      # so its features are computed once
  patch_grid: {value: 2}
  backbone_dim: {value: 64}
  prototype_dim: {value: 32}
  graph_hidden_dim: {value: 64}
  softmax_pairs: {value: seen}
  epochs: {value: 8}
  batch_size: {value: 32}
  lr: {min: 5e-4, max: 2e-2, distribution: log_uniform_values, prior: 3e-3}
  lambda_hsic: {values: [0, 1, 10], prior: 1}
