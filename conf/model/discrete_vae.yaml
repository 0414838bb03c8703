_target_: bbvi.models.DiscreteVAE
latent_dim: null
categories: null # of each latent; 2 (default) makes them Bernoulli
hidden: null # a width, or a list of them
network: null # mlp or conv
decoder: null # file.py:name of your own
example:
  path: digits.npz
  columns: [ink]
