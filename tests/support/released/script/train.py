import sys
import time

import torch


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.randn(256, 9, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        time.sleep(0.0002)
        return self.rows[row]


torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(Rows(), 16)
for epoch in range(int(sys.argv[1])):
    for batch in loader:
        loss = (model(batch[:, :8]) - batch[:, 8:]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"{loss.item():.3f}")
