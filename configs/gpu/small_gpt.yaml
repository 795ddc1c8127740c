# A decoder-only language model, at full size.
model: ../../examples/small_gpt.py:make_model
dataset: ../../examples/small_gpt.py:make_dataset
step: ../../examples/small_gpt.py:step
baseline: {batch_size: 16, lr: 3e-4}
