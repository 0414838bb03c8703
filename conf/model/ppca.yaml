_target_: bbvi.models.PPCA
latent_dim: null
example:
  path: digits.npz
  columns: [pixels]
