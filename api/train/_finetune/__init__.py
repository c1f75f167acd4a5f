"""Fine-tuning a model's file on a user's data: `finetune`, in `main.py`."""
