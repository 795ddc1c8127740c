# One Parquet file per sample.
model: ../examples/parquet_landmarks.py:make_model
dataset: ../examples/parquet_landmarks.py:make_dataset
step: ../examples/parquet_landmarks.py:step
baseline: {batch_size: 64, lr: 1e-3}
