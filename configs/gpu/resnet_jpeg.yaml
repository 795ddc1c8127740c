# A ResNet on JPEG files with random crops (needs torchvision), at full size.
model: ../../examples/resnet_jpeg.py:make_model
dataset: ../../examples/resnet_jpeg.py:make_dataset
step: ../../examples/resnet_jpeg.py:step
baseline: {batch_size: 64, lr: 1e-3}
