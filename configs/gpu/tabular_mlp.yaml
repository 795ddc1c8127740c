# A two-layer network on 100,000 rows.
model: ../../examples/tabular_mlp.py:make_model
dataset: ../../examples/tabular_mlp.py:make_dataset
step: ../../examples/tabular_mlp.py:step
baseline: {batch_size: 32, lr: 1e-3}
