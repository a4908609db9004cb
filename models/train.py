"""Train a reference network on the digits, export it, fold it and compare the predictions.

python -m models.train [NETWORK]
torchrun --nproc-per-node 2 -m models.train [NETWORK]
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import onnxruntime
import torch
import torch.distributed as dist
from torch import Tensor, nn

import bnfold
from models.digits import Digits, load_split
from models.fitting import fit
from models.networks import NETWORKS


@click.command(help=__doc__.splitlines()[0])
@click.argument("network", type=click.Choice(list(NETWORKS)), default="cnn")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The ONNX file, with its BatchNorms in place.  [default: build/NETWORK.onnx]",
)
@click.option("--steps", type=click.IntRange(min=10), default=400, show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
def main(network: str, output: Path | None, steps: int, seed: int, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda needs a CUDA device, and torch finds none")
    train, test = load_split()
    with joined_ranks(device) as rank:
        torch.manual_seed(seed)
        model = fit(NETWORKS[network]().to(device), train, steps, seed).cpu()
    if rank == 0:
        try:
            export_and_compare(model, test, output or Path("build", f"{network}.onnx"))
        except (bnfold.BnfoldError, OSError) as error:
            raise click.ClickException(str(error)) from error


@contextmanager
def joined_ranks(device: str) -> Iterator[int]:
    """Join the other processes if torchrun started this one, and yield its rank."""
    if not dist.is_torchelastic_launched():
        yield 0
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield dist.get_rank()
        # A process can abort if it exits while gloo's threads still hold its last tensors.
        dist.barrier()
    finally:
        dist.destroy_process_group()


def export_and_compare(model: nn.Module, test: Digits, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    bnfold.export(
        model, test.images[:2], path, fold=False, input_names=["image"], output_names=["logits"]
    )
    folded_path = path.with_suffix(".folded.onnx")
    result = bnfold.fold(path)
    result.save(folded_path)

    kept = [layer for layer in result.report.layers if layer.status == "kept"]
    found = len(result.report.layers)
    click.echo(f"wrote {path} and {folded_path}: {found - len(kept)} of {found} BatchNorms folded")
    for layer in kept:
        click.echo(f"kept {layer.name}: {layer.reason}")

    with torch.no_grad():
        expected = model(test.images)
    all_logits = {
        "PyTorch": expected,
        "ONNX": run_onnx(path, test.images),
        "folded ONNX": run_onnx(folded_path, test.images),
    }
    all_changed = 0
    for name, logits in all_logits.items():
        changed = int((logits.argmax(1) != expected.argmax(1)).sum())
        all_changed += changed
        click.echo(
            f"{name:<12} test accuracy {test.accuracy(logits):.2%}, "
            f"{changed} of {len(logits)} predictions changed"
        )
    if all_changed:
        raise click.ClickException("the predictions are not those of the trained model")


def run_onnx(path: Path, images: Tensor) -> Tensor:
    options = onnxruntime.SessionOptions()
    # Otherwise onnxruntime would fold the BatchNorms of the unfolded file itself.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"image": images.numpy()})[0])


if __name__ == "__main__":
    main()
