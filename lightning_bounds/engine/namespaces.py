"""A base class that the Trainers of both `lightning` and `pytorch_lightning` accept."""

from typing import TYPE_CHECKING

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass
