"""Models that are hard to trace: torchvision's detectors, and some from Hugging Face."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import torch
import torchvision
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import bnfold
from benchmarks.models.architectures import calibrated
from benchmarks.modules import norms
from benchmarks.tools import print_table
from models.graphs import run

_SIDE = 128


def _detector(name: str) -> nn.Module:
    is_rcnn = "rcnn" in name
    options = {"box_score_thresh" if is_rcnn else "score_thresh": 0.0}
    if not name.startswith("ssd"):
        options |= {"min_size": _SIDE, "max_size": _SIDE}
    if is_rcnn:
        options |= {"rpn_post_nms_top_n_test": 50, "box_detections_per_img": 10}
    return torchvision.models.get_model(
        name, weights=None, weights_backbone=None, num_classes=3, **options
    )


def _rt_detr() -> nn.Module:
    config = transformers.RTDetrConfig(decoder_layers=2, num_queries=50, num_labels=3)
    return transformers.RTDetrForObjectDetection(config)


MODELS: dict[str, Callable[[], nn.Module]] = {
    **{
        name: partial(_detector, name)
        for name in torchvision.models.list_models(torchvision.models.detection)
    },
    "hf: RT-DETR": _rt_detr,
    "hf: MobileViT": lambda: transformers.MobileViTForSemanticSegmentation(
        transformers.MobileViTConfig()
    ),
    "hf: SegFormer": lambda: transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig()
    ),
}


def _seeded(name: str) -> nn.Module:
    torch.manual_seed(0)
    return calibrated(MODELS[name](), torch.rand(4, 3, _SIDE, _SIDE))


def _scores(name: str, outputs: object) -> torch.Tensor:
    """What ties cannot reorder: a detector's best scores, or the largest of the first output."""
    first = tree_leaves(outputs)[0] if name.startswith("hf:") else outputs[0]["scores"]
    return torch.as_tensor(first).flatten().topk(5).values


def _behind_a_convolution(model: onnx.ModelProto) -> int:
    convolved = {node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    return sum(
        n.op_type == "BatchNormalization" and n.input[0] in convolved for n in model.graph.node
    )


@torch.no_grad()
def _row(name: str) -> list[object]:
    model, (x, unseen) = _seeded(name), torch.rand(2, 1, 3, _SIDE, _SIDE)
    is_listed = not name.startswith("hf:")
    example, outputs = (list(x) if is_listed else x,), model(unseen)
    want = _scores(name, outputs)

    def error(got: torch.Tensor) -> str:
        return f"{float((got - want).abs().max() / want.abs().max()):.0e}"

    def by_fold() -> str:
        result = bnfold.fold(model, example)
        found = _scores(name, result.model(list(unseen) if is_listed else unseen))
        way = "whole" if result.report.parts is None else "in parts"
        return f"{norms(result.report, 'kept')} left, {way}, {error(found)}"

    def by_export() -> str:
        with tempfile.TemporaryDirectory() as folder:
            report = bnfold.export(model, example, path := Path(folder) / "out.onnx")
            written = onnx.load(path)
        assert not _behind_a_convolution(written)
        found = run(
            written, {written.graph.input[0].name: (unseen[0] if is_listed else unseen).numpy()}
        )
        named = [dict(zip(outputs[0], found, strict=True))] if is_listed else found
        way = f"{report.exporter}, {len(report.guards)} guards"
        return f"{norms(report, 'kept')} left, {way}, {error(_scores(name, named))}"

    cells = []
    for job in by_fold, by_export:
        try:
            cells.append(job())
        except bnfold.BnfoldError as refusal:
            cells.append("refused: " + " ".join(str(refusal).split()))
    return [name, sum(hasattr(layer, "running_var") for layer in model.modules()), *cells]


def main() -> None:
    print_table(["Model", "BNs", "`fold`", "`export`"], map(_row, MODELS))


if __name__ == "__main__":
    main()
