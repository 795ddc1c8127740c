# Trials run inside the Transformers Trainer, with its own optimizer, clipping and schedule.
model: ../examples/distilbert.py:make_model
dataset: ../examples/distilbert.py:make_dataset
loader: {collate_fn: ../examples/distilbert.py:Padder}
loop: transformers
baseline: {batch_size: 8, lr: 5e-5}
budget: 3m
