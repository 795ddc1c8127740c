# A decoder-only language model, sized for a small CPU.
model:
  factory: ../examples/small_gpt.py:make_model
  args: {width: 64, depth: 2, vocabulary: 1024}
dataset:
  factory: ../examples/small_gpt.py:make_dataset
  args: {documents: 4096, length: 64, vocabulary: 1024}
step: ../examples/small_gpt.py:step
baseline: {batch_size: 16, lr: 3e-4}
