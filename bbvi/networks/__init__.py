"""The neural networks of encoders and decoders."""
