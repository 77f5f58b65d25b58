# UT-Zappos with and without language, on one frozen SigLIP, in the closed and the open world.
#   protoprop compare --space utzappos-language --out runs/language --test \
#     --models zero_shot,csp_short,protoprop,language
# On a GPU, give csp for csp_short, and --set data.image_size=224.
name: utzappos-language
data: {root: data/ut-zap50k, image_size: 160}  # half the work of 224; the photographs are 136 × 102
metric: {name: val_auc, goal: maximize}
budget: 10
seed: 0
early_terminate: {type: asha, min_epochs: 2}
finalists: {seeds: 3}

parameters:
  backbone: {value: google/siglip-base-patch16-224}
  freeze: {value: all}
  patch_grid: {value: 3}  # with pooled_blocks: only ProtoProp reads them, but all share one cache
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
  csp:  # the authors' settings: 3,580 steps
    validation: {folds: 0}
    parameters:
      epochs: {value: 20}
      batch_size: {value: 128}
      lr: {value: 5e-4}
      weight_decay: {value: 1e-5}
      eval_every: {value: 1}
  csp_short:  # cut down for a CPU, where a step takes 20 seconds whatever its batch: 55 steps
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
      csp_dropout: {value: 0}  # one mask a step is too much noise for so few
      eval_every: {value: 2.5}
  zero_shot:
    budget: 1
    finalists: {top: 0}
