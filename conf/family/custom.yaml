name: custom
source: null # file.py:name of a callable (latent, batch), or of a class that the other keys build
