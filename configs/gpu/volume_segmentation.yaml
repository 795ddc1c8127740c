# 3-D segmentation with heavy random augmentation, at full size.
model: ../../examples/volume_segmentation.py:make_model
dataset: ../../examples/volume_segmentation.py:make_dataset
step: ../../examples/volume_segmentation.py:step
baseline: {batch_size: 2, lr: 1e-3}
