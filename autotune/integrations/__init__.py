"""Lightning and Transformers. Each is imported only when it is used."""
