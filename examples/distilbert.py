"""Fine-tune DistilBERT on padded batches with the Transformers Trainer. Downloads about 270 MB.

autotune search configs/distilbert.yaml -o tuned.yaml
python examples/distilbert.py tuned.yaml
"""

import random
import sys
import tempfile

import datasets
import transformers
from torch import nn

import autotune

NAME = "distilbert/distilbert-base-uncased"
OPENINGS = ("", "Honestly, ", "I have to say that ", "We went on Friday with two friends, and ")
SUBJECTS = ("the film", "the food", "the service", "the second half", "the music", "the room")
OPINIONS = (
    ("awful", "dull", "a waste of money", "far worse than we had hoped", "a mess"),
    ("great", "lovely", "worth every penny", "far better than we had feared", "a delight"),
)


def make_model() -> nn.Module:
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


def make_dataset(rows: int = 256, seed: int = 0) -> datasets.Dataset:
    """Generated one-line reviews, tokenized and not yet padded."""
    pick = random.Random(seed).choice
    labels = [row % 2 for row in range(rows)]
    texts = [f"{pick(OPENINGS)}{pick(SUBJECTS)} was {pick(OPINIONS[label])}." for label in labels]
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts, return_token_type_ids=False)
    return datasets.Dataset.from_dict({**tokens, "labels": labels})


class Padder(transformers.DataCollatorWithPadding):
    """Loads its own tokenizer, so that a config can name it."""

    def __init__(self, pad_to_multiple_of: int | None = None) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        super().__init__(tokenizer, pad_to_multiple_of=pad_to_multiple_of)


def main(tuned: str = "tuned.yaml") -> None:
    transformers.set_seed(0)
    settings = autotune.load(tuned)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **autotune.transformers_kwargs(settings, with_callback=True),
            output_dir=folder,
            num_train_epochs=1,
            save_strategy="no",
        )
        trainer = transformers.Trainer(
            model=make_model(),
            args=arguments,
            train_dataset=make_dataset(),
            data_collator=Padder(),
            callbacks=[autotune.transformers_callback(settings)],
        )
        trainer.train()
        test = trainer.predict(make_dataset(rows=64, seed=1))
    print(f"Accuracy on new reviews: {(test.predictions.argmax(1) == test.label_ids).mean():.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
