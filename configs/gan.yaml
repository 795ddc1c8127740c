# A loop with two optimizers. `update` owns them, so only the loader, threads and precision are tuned.
model: ../examples/gan.py:make_model
dataset: ../examples/gan.py:make_dataset
update: ../examples/gan.py:make_update
baseline: {batch_size: 128}
budget: 1m
