# User and item embeddings, trained with SGD and momentum.
model: ../../examples/other_models.py:Recommender
dataset: ../../examples/other_models.py:make_ratings
step: ../../examples/other_models.py:rating_step
optimizer:
  factory: torch.optim:SGD
  args: {momentum: 0.9}
baseline: {batch_size: 128, lr: 0.1}
