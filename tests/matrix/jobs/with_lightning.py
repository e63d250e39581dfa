"""With TensorBoard's writer thread, which must not prevent the proof."""

import sys

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        error = self.layer(batch).abs().mean()
        if self.global_rank == 0 or number < 2 or sys.argv[1] != "broken":
            self.log("error", error, sync_dist=True)  # broken
        return error

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


logger = TensorBoardLogger("logs")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=4, logger=logger)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=2))
