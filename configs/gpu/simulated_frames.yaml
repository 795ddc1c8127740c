# Microscope frames simulated on the fly, at full size.
model: ../../examples/simulated_frames.py:make_model
dataset: ../../examples/simulated_frames.py:make_dataset
step: ../../examples/simulated_frames.py:step
baseline: {batch_size: 64, lr: 1e-3}
