# Large JPEG files with random crops (needs torchvision), on an emulated accelerator.
model: ../examples/photo_crops.py:make_model
dataset: ../examples/photo_crops.py:make_dataset
step: ../examples/photo_crops.py:step
baseline: {batch_size: 32, lr: 1e-3}
search: {compile: none}  # the step only sleeps
