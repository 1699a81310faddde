# There is no default checkpoint: set model.path.
model:
  unnorm_key: libero_90
