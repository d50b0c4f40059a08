"""Train a multi-label classifier on per-clip features with PyTorch.

The input is two Zarr groups that hold one array of ``(time, feature)`` for each clip, and a CSV
file with a row for each clip: its targets, and three columns that say which split it is in.
Training sees one random window of each clip in each epoch. Evaluation sees all windows, padded,
and averages them for each clip.

    python examples/clips.py                    # on made-up data
    python examples/clips.py --video v.zarr --labels labels.csv --targets ring spots ice
"""

import argparse
import csv
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
import zarr
from torch.utils.data import DataLoader

import trainmap as tm

TARGETS = ("ring", "spots", "ice")
SPLITS = ("train", "validation", "test")
WINDOW = 8


def write_data(folder, clips=60):
    """Make up clips of different lengths, in which each target raises one feature of each group."""
    random = np.random.default_rng(0)
    paths = {name: Path(folder, f"{name}.zarr") for name in ("video", "audio")}
    groups = {name: zarr.open_group(path, mode="w") for name, path in paths.items()}
    labels = Path(folder, "labels.csv")
    with labels.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["clip", *TARGETS, *SPLITS])
        for number in range(clips):
            clip, length = f"{number:04}", random.integers(5, 30)
            targets = random.integers(2, size=len(TARGETS))
            for group, width in zip(groups.values(), (6, 4), strict=True):
                features = random.normal(size=(length, width)).astype(np.float32)
                features[:, : len(TARGETS)] += 4 * targets - 2
                group[clip] = features
            split = SPLITS[max(number % 5 - 2, 0)]
            writer.writerow([clip, *targets, *(int(name == split) for name in SPLITS)])
    return paths, labels


def as_inputs(groups, targets, index, clip, data):
    """The model's input and target, from one clip's windows and its row of the table."""
    return {
        "x": np.concatenate([data[name] for name in groups], axis=-1, dtype=np.float32),
        "y": np.array([data[f"labels.{name}"] for name in targets], np.float32),
    }


def as_windows(groups, targets, index, clip, data):
    inputs = as_inputs(groups, targets, index, clip, data)
    return {"x": tm.Rows(inputs["x"]), "y": inputs["y"]}


def dataset(groups, labels, targets, split):
    """One split: a random window of each clip for training, and otherwise all its windows."""
    sources = {name: tm.zarr(path) for name, path in groups.items()}
    sources["labels"] = tm.table(labels, id="clip", text="clip", where={split: 1})
    clips = tm.trains(sources)
    if split == "train":
        windows, kernel = clips.clip(WINDOW, pad=True, fill=0), as_inputs
    else:
        windows, kernel = clips.row_windows(WINDOW, WINDOW, pad=True, fill=0), as_windows
    inputs = windows.apply(functools.partial(kernel, list(groups), targets))
    return inputs.select("x", "valid", "y").torch(seed=0)


def logits(model, batch):
    """The model's output for each window, averaged over the times that are not padding."""
    valid = batch["valid"][..., None]
    return (model(batch["x"]) * valid).sum(1) / valid.sum(1)


def accuracy(model, loader):
    right = []
    with torch.no_grad():
        for batch in loader:
            counts = batch["counts"].tolist()
            pairs = zip(logits(model, batch).split(counts), batch["y"].split(counts), strict=True)
            right += [(output.mean(0) > 0) == (y[0] > 0) for output, y in pairs]
    return float(torch.stack(right).float().mean())


def run(groups, labels, targets=TARGETS, epochs=5, workers=2):
    """Train, and give the fraction of targets that are right in the validation and test splits."""
    torch.manual_seed(0)
    loaders = {
        split: DataLoader(
            dataset(groups, labels, targets, split),
            batch_size=6,
            shuffle=split == "train",
            collate_fn=tm.collate,
            num_workers=workers,
        )
        for split in SPLITS
    }
    training = loaders.pop("train")
    model = torch.nn.Linear(training.dataset[0]["x"].shape[-1], len(targets))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(epochs):
        training.dataset.set_epoch(epoch)
        for batch in training:
            loss = torch.nn.BCEWithLogitsLoss()(logits(model, batch), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {split: accuracy(model, loader) for split, loader in loaders.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--video", help="a Zarr group with an array for each clip")
    parser.add_argument("--audio", help="another, with as many rows in each clip")
    parser.add_argument("--labels", help=f"a CSV file with the columns clip, {', '.join(SPLITS)}")
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="its columns of targets")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(arguments)
    groups = {name: getattr(args, name) for name in ("video", "audio") if getattr(args, name)}
    if bool(groups) != bool(args.labels):
        parser.error("give --labels together with --video, --audio or both")
    with tempfile.TemporaryDirectory() as folder:
        groups, labels = (groups, args.labels) if groups else write_data(folder)
        for split, right in run(groups, labels, args.targets, workers=args.workers).items():
            print(f"{split}: {right:.0%} of the targets are right")


if __name__ == "__main__":
    main()
