# tuned.yaml and search.jsonl are what commit e388ac3 wrote for this job. Never edit any of the four.
model: job.py:make_model
dataset: {factory: job.py:make_dataset, args: {rows: 4096}}
loss: torch.nn:MSELoss
optimizer: torch.optim:AdamW
loader: {shuffle: true}
baseline: {batch_size: 32, lr: 3e-3}
clip_norm: 1.0
budget: 30s
search: {compile: none, batch_size: 32}
