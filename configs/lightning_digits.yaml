# Trials run inside Lightning's Trainer, with the module's own step and optimizer.
model: ../examples/lightning_digits.py:Classifier
dataset: ../examples/lightning_digits.py:Digits
loop: lightning
baseline: {batch_size: 32, lr: 1e-3}
budget: 1m
