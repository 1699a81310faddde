# There is no default checkpoint: set model.path.
env:
  suite: libero_90
model:
  unnorm_key: libero_90
