"""Training on stock ONNX Runtime: losses, optimizers, the step file and its driver."""

from ._finetune.main import finetune
from ._lora.adapters import LoRA
from ._losses import binary_cross_entropy, causal_lm, cross_entropy, ctc, l1, mse
from ._optimizers import SGD, Adam, AdamW
from ._step import SavedStep, save_step
from ._trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LoRA",
    "SavedStep",
    "Trainer",
    "binary_cross_entropy",
    "causal_lm",
    "cross_entropy",
    "ctc",
    "finetune",
    "l1",
    "mse",
    "save_step",
]
