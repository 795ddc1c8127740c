# scikit-learn's digits. With `epochs`, the search minimises the whole job's time, set-up included.
model: ../examples/digits.py:make_model
dataset: ../examples/digits.py:make_dataset
validation:
  factory: ../examples/digits.py:make_dataset
  args: {held_out: true}
loss: torch.nn.functional:cross_entropy
baseline: {batch_size: 32, lr: 1e-3}
epochs: 40
budget: 1m
