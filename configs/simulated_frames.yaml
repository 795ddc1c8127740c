# Microscope frames simulated on the fly, sized for a small CPU.
model:
  factory: ../examples/simulated_frames.py:make_model
  args: {channels: 8}
dataset:
  factory: ../examples/simulated_frames.py:make_dataset
  args: {count: 8192, side: 24}
step: ../examples/simulated_frames.py:step
baseline: {batch_size: 64, lr: 1e-3}
