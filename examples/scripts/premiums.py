"""A loop at the top level, with no functions. Usage: premiums.py [EPOCHS] [ROWS]"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

epochs = int(sys.argv[1]) if sys.argv[1:] else 20
rows = int(sys.argv[2]) if sys.argv[2:] else 100_000
torch.manual_seed(0)
features = torch.randn(rows, 121)
dataset = TensorDataset(features, features[:, :3].sum(1, keepdim=True).tanh())
loader = DataLoader(dataset, batch_size=32, shuffle=True)
net = nn.Sequential(nn.Linear(121, 64), nn.ReLU(), nn.Linear(64, 1))
criterion, optimizer = nn.MSELoss(), torch.optim.Adam(net.parameters(), lr=1e-3)

for epoch in range(epochs):
    total = 0.0
    for x, y in loader:
        optimizer.zero_grad()
        predicted = net(x)
        loss = criterion(predicted, y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.6f}")
