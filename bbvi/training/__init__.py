"""The LightningModule, `fit`, and the folders, checkpoints and processes of runs."""
