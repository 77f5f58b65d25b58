# A starting point for your own data: copy it, or use it as it is with
#   protoprop search --space custom --data labels.csv
# docs/spaces.md describes every key, and docs/settings.md every parameter.
name: custom                  # results go to runs/<name>

data:
  root: data/labels.csv       # a table with image, attribute and object columns, or a folder
  image_size: 224
  crop: whole                 # whole, pad or center
  # unseen: 0.4               # the share of pairs held out, where the data has no split of its own
  # columns: {image: photo, attribute: finish, object: part}

metric: {name: val_hm, goal: maximize}
budget: 20                    # full trainings, or a time such as 6h; a higher --budget extends
seed: 0
early_terminate: {type: asha, min_epochs: auto}   # or {type: none}
finalists: {top: auto, seeds: auto}               # as the budget allows; top: 0 skips them
resources: {gpus_per_trial: auto, concurrency: auto}

# Each parameter has a value, a list of values, or a min and a max. Trial 0 trains the priors.
# With a GPU: a ResNet-18, fine-tuned.
parameters:
  backbone: {value: resnet18}
  weights: {value: torchvision}
  epochs: {value: 15}
  batch_size: {value: 64}
  schedule: {value: cosine}
  augmentation: {value: flip_shift}   # use shift where a mirror image has another label
  lr: {min: 5e-5, max: 1e-2, distribution: log_uniform_values, prior: 5e-4}
  weight_decay: {values: [0, 5e-5, 5e-4], prior: 5e-5}
  prototype_dim: {values: [256, 300, 512], prior: 256}
  backbone_dim: {values: [256, 300, 512], prior: 512}
  graph_layers: {values: [1, 2, 3], prior: 2}
  graph_hidden_dim: {values: [256, 512, 1024, 2048, 4096], prior: 512, when: {graph_layers: [2, 3]}}
  lambda_hsic: {values: [0, 1, 5, 10, 25, 50], prior: 10}
  lambda_clst: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
  lambda_sep: {values: [0, 0.005, 0.01, 0.05, 0.1], prior: 0.01}
  # The authors' code's ways, which beat the paper's equations on validation (reports/hsic).
  class_score: {value: pooled}
  cluster_metric: {value: score}
  hsic_bandwidth: {value: median_squared}
  graph_bias: {value: true}

# In place of the above on a machine with no GPU: a frozen DINOv2, whose features are computed once.
without_gpu:
  data: {image_size: auto}    # near the images' own size
  budget: 40
  early_terminate: {min_epochs: 5}   # an earlier rung favours too little dropout
  checkpoints: {keep: 6}
  parameters:                 # batch_size follows the data, and precision the CPU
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
    ema_decay: {value: 0.99}
    epochs: {value: 15}
    eval_every: {value: 5}
    lr: {min: 2e-3, max: 2e-2, distribution: log_uniform_values, prior: 5e-3}
    temperature: {min: 0.05, max: 1, distribution: log_uniform_values, prior: 0.2}
    feature_dropout: {values: [0.3, 0.45, 0.6, 0.75], prior: 0.6}
    mlp_dropout: {values: [0.3, 0.5, 0.7], prior: 0.5}
    head_weight: {values: [0, 0.3, 0.6], prior: 0.3}
    graph_layers: {values: [1, 2], prior: 2}
    lambda_hsic: {values: [0, 5], prior: 0}
