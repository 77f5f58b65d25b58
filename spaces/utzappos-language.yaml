# UT-Zappos with and without language, on one frozen SigLIP, in the closed and the open world.
#   protoprop compare --space utzappos-language --out runs/language --test \
#     --models zero_shot,csp_short,protoprop,language
# On a GPU, use csp in place of csp_short, and add --set data.image_size=224.
name: utzappos-language
# 160 px is half the work of 224, and the photographs have only 136 × 102 pixels.
data: {root: data/ut-zap50k, image_size: 160}
metric: {name: val_auc, goal: maximize}
budget: 10
seed: 0
early_terminate: {type: asha, min_epochs: 2}
finalists: {seeds: 3}

parameters:
  backbone: {value: google/siglip-base-patch16-224}
  freeze: {value: all}
  # Only ProtoProp reads the next two, but this way all models share one feature cache.
  patch_grid: {value: 3}
  pooled_blocks: {value: 3}

models:
  protoprop:
    parameters: &protoprop
      pooling: {value: token_mean_max}
      image_mlp: {value: true}
      prototype_dim: {value: 64}
      graph_hidden_dim: {value: 256}
      softmax_pairs: {value: seen}
      lambda_hsic: {value: 0}
      optimizer: {value: adamw}
      weight_decay: {value: 0.01}
      schedule: {value: cosine}
      ema_decay: {value: 0.995}
      epochs: {value: 6}
      batch_size: {value: 128}
      eval_every: {value: 1}
      mlp_dropout: {value: 0.3}
      lr: {min: 5e-4, max: 6e-3, distribution: log_uniform_values, prior: 3e-3}
      temperature: {min: 0.1, max: 3, distribution: log_uniform_values, prior: 0.3}
      feature_dropout: {values: [0.3, 0.45, 0.6], prior: 0.3}
      head_weight: {values: [0, 0.3, 0.6], prior: 0.3}
  language:
    parameters:
      <<: *protoprop
      model: {value: protoprop}
      node_features: {value: text}
  csp:  # These are its authors' settings, which take 3,580 steps.
    validation: {folds: 0}
    parameters:
      epochs: {value: 20}
      batch_size: {value: 128}
      lr: {value: 5e-4}
      weight_decay: {value: 1e-5}
      eval_every: {value: 1}
  csp_short:  # This takes 55 steps, as on a CPU a step takes 20 seconds at any batch size.
    budget: 1
    finalists: {top: 0}
    early_terminate: {type: none}
    parameters:
      model: {value: csp}
      epochs: {value: 5}
      batch_size: {value: 2048}
      lr: {value: 0.02}
      schedule: {value: cosine}
      weight_decay: {value: 1e-5}
      csp_dropout: {value: 0}  # One mask for each step is too much noise for so few steps.
      eval_every: {value: 2.5}
  zero_shot:
    budget: 1
    finalists: {top: 0}
