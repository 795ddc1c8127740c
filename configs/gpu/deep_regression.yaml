# Five narrow layers on 8,000 rows.
model: ../../examples/deep_regression.py:make_model
dataset: ../../examples/deep_regression.py:make_dataset
step: ../../examples/deep_regression.py:step
baseline: {batch_size: 256, lr: 1e-3}
