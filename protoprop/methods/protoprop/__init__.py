"""ProtoProp (Ruis, Burghouts and Bucur, NeurIPS 2021).

Each part of the paper is found here:

- Figure 2, the local prototypes and softmax pooling: `prototypes.PrototypeLayer` and
  `prototypes.PrototypeMatch`.
- Eq. 1, the heads' cross-entropy: `model.ProtoProp.losses`, on `PrototypeMatch.max_scores`.
- Eq. 2, Clst and Sep: `losses.cluster_cost` and `losses.separation_cost`.
- Eq. 3, the independence loss: `losses.hsic_with_labels`, weighted in `model.ProtoProp.losses`.
- Appendix A.2, the HSIC estimator: `losses.normalized_hsic` and `losses.gaussian_kernel`.
- Eq. 4, the graph convolution: `graph.CompositionGraph`.
- Figure 3, the whole model: `model.ProtoProp`.

A head is one set of prototypes with its projection. There is one for each attribute column and one
for the objects. A scale is one of the backbone's feature maps (appendix A.4.1).
"""
