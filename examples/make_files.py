"""Write the example files: made-up products and questions, with all-MiniLM-L6-v2 embeddings."""

from pathlib import Path

import polars as pl
from sentence_transformers import SentenceTransformer

PRODUCTS = [
    "Wireless noise-cancelling headphones",
    "Noise-cancelling wireless headphones, black",
    "Bluetooth earbuds with charging case",
    "Portable waterproof speaker",
    "Stainless steel electric kettle",
    "Electric kettle, stainless steel",
    "Espresso machine with milk frother",
    "Cast iron frying pan",
    "Trail running shoes",
    "Waterproof hiking boots",
    "Two-person camping tent",
    "Down sleeping bag",
]
QUESTIONS = [
    "something to listen to music on a flight",
    "make a hot drink",
    "footwear for mountains",
]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
for name, texts in (("products", PRODUCTS), ("questions", QUESTIONS)):
    table = pl.DataFrame({"text": texts, "embedding": model.encode(texts)})
    table.write_parquet(Path(__file__).with_name(f"{name}.parquet"))
