name: custom
source: null # file.py:name of a function (latent, predictor) -> Distribution
columns: null # the columns that it reads from its third parameter, batch
