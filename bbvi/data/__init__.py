"""From files and frames to the batches that a model sees."""
