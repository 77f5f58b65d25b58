"""Go from a table of images to a prediction, with the Python interface."""

# %% [markdown]
# # A tour of the Python interface
# Run it cell by cell in Jupyter or VS Code, or whole with `python examples/tour.py`. It writes to
# the working directory, and takes about a minute.

# %% Your own data is a table of image, attribute and object. Here we draw some.
import random
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw

import search

folder = Path("tour")
(folder / "images").mkdir(parents=True, exist_ok=True)
rng, rows = random.Random(0), []
for colour in ("red", "green", "blue", "orange"):
    for shape, corners in (("triangle", 3), ("square", 4), ("disc", 32)):
        for number in range(60):
            image = Image.new("RGB", (32, 32), "white")
            circle = rng.uniform(13, 19), rng.uniform(13, 19), rng.uniform(9, 13)
            ImageDraw.Draw(image).regular_polygon(circle, corners, rng.uniform(-15, 15), colour)
            name = f"images/{colour}-{shape}-{number}.png"
            image.save(folder / name)
            rows.append({"image": name, "attribute": colour, "object": shape})
pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)

# %% A space is a file or a dict. Running this cell again resumes; more trials extend.
space = {
    "data": {"image_size": 32, "unseen": 0.25},
    "finalists": {"top": 1, "seeds": 2},
    "parameters": {
        "backbone": {"value": "small"},
        "weights": {"value": "none"},
        "epochs": {"value": 10},
        "batch_size": {"value": 32},
        "lr": {"min": 5e-4, "max": 1e-2, "distribution": "log_uniform_values", "prior": 2e-3},
        "lambda_hsic": {"values": [0, 1, 10]},
    },
}
run = search.tune(space, data=folder / "labels.csv", out=folder / "run", trials=4)

# %% The results are pandas frames.
print(run.trials[["trial", "state", "lr", "lambda_hsic", "val_hm"]])
print(run.best.params, run.best.val["hm"])

# %% So a plot is one call.
curves = run.curves.pivot(index="epoch", columns="trial", values="val_hm")
axes = curves.interpolate(limit_area="inside").plot(ylabel="validation HM")
axes.figure.savefig(folder / "curves.png")

# %% Test once, when the searching is over. Every use is recorded.
print(f"Test HM {run.test()['hm']:.1%}; see {run.report()}")

# %% Predict.
(ranked,) = search.open_run(folder / "run").model().predict([folder / rows[0]["image"]], top=2)
print(ranked)
