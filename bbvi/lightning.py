"""`ELBOModule` for the Trainer of the ``lightning`` package, which does not take ``pytorch_lightning``'s."""

from lightning.pytorch import LightningModule

from bbvi.training.module import Hooks


class ELBOModule(Hooks, LightningModule):  # type: ignore[misc]
    """As `bbvi.ELBOModule`."""
