source: null # file.py:name of a callable (latent, batch) -> Distribution, or of a class that makes one
observed: null # the column that the distribution is over
