model: autotune.demo.job:make_model
dataset: autotune.demo.job:make_dataset
loss: torch.nn.functional:cross_entropy
optimizer: torch.optim:Adam
loader: {shuffle: true}
baseline: {batch_size: 32, lr: 1e-3}
budget: 1m
