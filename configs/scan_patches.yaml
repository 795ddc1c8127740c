# Random patches of compressed 3-D scans, on an emulated accelerator.
model: ../examples/scan_patches.py:make_model
dataset: ../examples/scan_patches.py:make_dataset
step: ../examples/scan_patches.py:step
baseline: {batch_size: 4, lr: 1e-3}
search: {compile: none}  # the step only sleeps
