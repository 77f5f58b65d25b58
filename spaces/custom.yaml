# For your own data, on any machine. Copy this file, or use it as it is:
#   protoprop search --space custom --data labels.csv --budget 5m
# docs/keys.md describes every key, and docs/settings.md every parameter.
name: custom                  # The results go to runs/<name>.
data:
  root: data/labels.csv       # A table with image, attribute and object columns, or a folder.
  decode_size: auto           # All image sizes share one decoded copy, so models can be combined.
  crop: whole                 # How an image is made square: whole, pad or center.
  # unseen: 0.4               # The fraction of pairs to hold out, if the data has no split.
  # columns: {image: photo, attribute: finish, object: part}
metric: {name: val_hm, goal: maximize}
budget: 40                    # Full trainings, or a time such as 6h. Raise it to extend a search.
seed: 0
# An earlier first rung would favour too little dropout.
early_terminate: {type: asha, min_epochs: 5}
# The final model combines the leading trials, so no final selection among them is needed.
finalists: {top: 1, seeds: auto}
checkpoints: {keep: 12}
resources: {gpus_per_trial: auto, concurrency: auto}
# limits: {latency_ms: 50, size_mb: 200}   # The final model's maximum latency and size.

# Each parameter has a value, a list of values, or a min and a max. Its prior is its value in the
# default configuration, which trial 0 trains.
parameters:
  model: {values: [protoprop, additive, crm], prior: protoprop}
  backbone:
    values:
      - facebook/dinov2-small
      - microsoft/resnet-50
      - microsoft/resnet-18
      - google/siglip-base-patch16-224
      - facebook/dinov2-base
      - timm/mobilenetv3_large_100.ra_in1k
    prior: facebook/dinov2-small
  image_size:
    values: [112, 168, 224]
    prior: 168
    cases:                    # SigLIP needs a whole number of 16 px patches.
      - {when: {backbone: google/siglip-base-patch16-224}, values: [112, 160, 224], prior: 160}

  # A frozen backbone's features are computed once. The outputs of its last pooled_blocks blocks
  # are each pooled, and then concatenated.
  freeze: {value: all}
  pooling: {value: token_mean_max}
  pooled_blocks:
    value: 3
    cases:
      - {when: {backbone: [microsoft/resnet-50, microsoft/resnet-18]}, value: 4}
      - when: {backbone: [facebook/dinov2-small, facebook/dinov2-base, google/siglip-base-patch16-224]}
        value: 6
  pooled_last: {values: [null, 3, 1], prior: null}   # A head reads all, or only the deepest.
  scales: {value: 2}
  patch_grid: {value: 3}
  precision: {value: fastest}

  # Fine-tuning starts from a head that was trained on the frozen backbone.
  tuned_blocks: {values: [null, 3], prior: null}
  head_epochs: {value: 10}
  backbone_lr:
    min: 1e-5
    max: 3e-4
    distribution: log_uniform_values
    prior: 1e-4
    cases: [{when: {tuned_blocks: [null, 0]}, value: 1e-4}]
  augmentation:               # There are no flips, as a mirror image may have another label.
    value: shift
    cases:
      - {when: {tuned_blocks: [null, 0]}, value: none}
      - {when: {model: additive}, value: none}

  epochs:
    value: 6
    cases: [{when: {tuned_blocks: [null, 0]}, value: 15}]
  eval_every:                 # A fine-tuning that runs out of time keeps its last validation's model.
    value: 2
    cases: [{when: {tuned_blocks: [null, 0]}, value: 5}]
  batch_size: {value: auto}
  optimizer: {value: adamw}
  weight_decay: {value: 0.01}
  schedule: {value: cosine}
  lr:
    min: 2e-3
    max: 2e-2
    distribution: log_uniform_values
    prior: 5e-3
    cases: [{when: {model: crm}, min: 3e-3, max: 4e-2, distribution: log_uniform_values, prior: 1e-2}]
  feature_dropout: {values: [0.3, 0.45, 0.6, 0.75], prior: 0.6}

  # These are settings of the methods additive and crm.
  patch_features: {values: [true, false], prior: true}
  prior_weight:
    values: [0, 0.5, 1]
    prior: 0.5
    cases: [{when: {model: crm}, value: 1}]
  ridge: {values: [0.1, 0.2, 0.5, 1, 3], prior: 0.5}

  # These are settings of the method protoprop.
  image_mlp: {value: true}
  backbone_dim: {value: 256}
  prototype_dim: {value: 64}
  graph_hidden_dim: {value: 256}
  softmax_pairs: {value: seen}
  ema_decay: {value: 0.99}
  pair_constants: {values: [none, crm], prior: none}
  temperature: {min: 0.05, max: 1, distribution: log_uniform_values, prior: 0.2}
  mlp_dropout: {values: [0.3, 0.5, 0.7], prior: 0.5}
  head_weight: {values: [0, 0.3, 0.6], prior: 0.3}
  graph_layers: {values: [1, 2], prior: 2}
  lambda_hsic: {values: [0, 5], prior: 0}

# After the default configuration, these are trained to the end in this order, as far as the budget
# allows.
portfolio:
  - {model: additive}
  - {model: crm}
  - {model: additive, backbone: microsoft/resnet-18, image_size: 224}
  - {model: crm, backbone: microsoft/resnet-18, image_size: 224}
  - {model: additive, backbone: microsoft/resnet-50, image_size: 112}
  - {model: crm, backbone: microsoft/resnet-50, image_size: 112}
  - {model: additive, backbone: timm/mobilenetv3_large_100.ra_in1k, image_size: 112}
  - {model: additive, backbone: microsoft/resnet-18, image_size: 112}
  - {model: additive, backbone: google/siglip-base-patch16-224}
  - {model: crm, backbone: google/siglip-base-patch16-224}
  - {model: additive, image_size: 224}
  - {model: crm, image_size: 224}
  - {model: additive, backbone: microsoft/resnet-50, image_size: 224}
  - {model: crm, backbone: microsoft/resnet-50, image_size: 224}
  - {model: protoprop, backbone: google/siglip-base-patch16-224}
  - {model: additive, backbone: facebook/dinov2-base, image_size: 224}
  - {model: crm, backbone: facebook/dinov2-base, image_size: 224}
  - {model: protoprop, base: best}
  - {model: crm, base: best, tuned_blocks: 3}
  - {model: additive, backbone: google/siglip-base-patch16-224, image_size: 224}
  - {model: crm, backbone: google/siglip-base-patch16-224, image_size: 224}
  - {model: protoprop, backbone: google/siglip-base-patch16-224, image_size: 224}
  - {model: protoprop, base: best, tuned_blocks: 3}
