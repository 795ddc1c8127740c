# 3-D segmentation with heavy random augmentation, sized for a small CPU.
model:
  factory: ../examples/volume_segmentation.py:make_model
  args: {channels: 12}
dataset:
  factory: ../examples/volume_segmentation.py:make_dataset
  args: {count: 128, side: 64}
step: ../examples/volume_segmentation.py:step
baseline: {batch_size: 2, lr: 1e-3}
