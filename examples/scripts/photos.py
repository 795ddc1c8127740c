"""Fine-tuning on large JPEG files, with an emulated accelerator. Usage: photos.py [EPOCHS]"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent))
from photo_crops import make_dataset, make_model, step

if __name__ == "__main__":
    torch.manual_seed(0)
    loader, model = DataLoader(make_dataset(), 32, shuffle=True, num_workers=2), make_model()
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        for batch in loader:
            optimizer.zero_grad()
            loss = step(model, batch)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.6f}")
