"""transformers as the reference for Shoal's models. Only `cases` can be imported without torch."""
