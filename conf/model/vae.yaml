_target_: bbvi.models.VAE
latent_dim: null
hidden: null # a width, or a list of them
network: null # mlp or conv
decoder: null # file.py:name of your own
example:
  path: digits.npz
  columns: [ink]
