# CLEVR renders with three groups, split anew so that each hides pairs. README.md has the command.
name: clevr-groups
data:
  root: clevr-renders/objects_metadata.csv
  image_size: 64
  columns: {image: image_filename, attribute: [color, material, size], object: shape, split: ""}
parameters:
  backbone: {value: small}
  weights: {value: none}
  lr: {value: 2e-3}
  schedule: {value: cosine}
  augmentation: {value: flip_shift}
  epochs: {value: 40}
  eval_every: {value: 4}
  batch_size: {value: 64}
