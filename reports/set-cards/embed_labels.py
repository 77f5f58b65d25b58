"""Print stand-in word vectors for a labels table: each label embedded by a sentence encoder.

They are not word2vec, which the paper uses. Needs `pip install sentence-transformers`.
"""

import csv
import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

with Path(sys.argv[1]).open(encoding="utf-8") as table:
    labels = sorted({row[key] for row in csv.DictReader(table) for key in ("attribute", "object")})
vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(labels)
for label, vector in zip(labels, vectors, strict=True):
    print(label.replace(" ", "_"), *(f"{number:.5f}" for number in vector))
