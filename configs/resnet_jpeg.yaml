# A ResNet on JPEG files with random crops (needs torchvision), sized for a small CPU.
model:
  factory: ../examples/resnet_jpeg.py:make_model
  args: {name: resnet18}
dataset:
  factory: ../examples/resnet_jpeg.py:make_dataset
  args: {files: 200, repeats: 10, side: 64}
step: ../examples/resnet_jpeg.py:step
baseline: {batch_size: 16, lr: 1e-3}  # a batch of 64 takes two cores most of a second
