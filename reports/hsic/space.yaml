# The base shapes-small of README.md. The other settings are the paper's, which are the defaults.
name: hsic
data: {root: "builtin:shapes", split: "4:6", image_size: 64, unseen_pairs: same}
parameters:
  backbone: {value: small}
  weights: {value: none}
  lr: {value: 2e-3}
  epochs: {value: 10}
  batch_size: {value: 64}
