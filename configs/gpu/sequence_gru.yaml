# A GRU that classifies short sequences, trained with AdamW.
model: ../../examples/other_models.py:SequenceClassifier
dataset: ../../examples/other_models.py:make_sequences
step: ../../examples/other_models.py:sequence_step
optimizer: torch.optim:AdamW
baseline: {batch_size: 32, lr: 3e-3}
