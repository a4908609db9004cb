"""Fold one model of many families, beside torch.fx's fuser and with its class, and export it."""

from __future__ import annotations

import copy
import tempfile
import warnings
from pathlib import Path

import timm
import torch
from torch.fx.experimental.optimization import fuse
from torch.utils._pytree import tree_leaves

import bnfold
from benchmarks import detectors, families
from benchmarks.models.architectures import seeded
from benchmarks.modules import norms
from benchmarks.tools import print_table

_TIMM = """
    botnet26t_256 coatnet_nano_rw_224 convmixer_768_32 cs3darknet_s cspresnet50 dla34 dpn68
    eca_halonext26ts ecaresnet26t efficientformer_l1 efficientformerv2_s0 efficientvit_b0
    efficientvit_m0 ese_vovnet19b_dw fasternet_t0 fastvit_t8 fbnetv3_b gcresnext26ts gernet_s
    ghostnet_050 ghostnetv2_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto
    inception_v4 lambda_resnet26t lcnet_050 legacy_seresnet18 legacy_xception levit_128s
    maxvit_pico_rw_256 mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs regnety_002
    repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d resnetv2_50 rexnet_100
    selecsls42 shvit_s1 skresnet18 starnet_s050 swiftformer_xs tf_efficientnet_lite0 tiny_vit_5m_224
    tresnet_m visformer_tiny xception41
"""
_TORCHVISION = """
    densenet121 efficientnet_v2_s googlenet mnasnet0_5 mobilenet_v2 resnext50_32x4d
    shufflenet_v2_x0_5 vgg11_bn deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
_VIDEO = {
    "r2plus1d_18": (1, 3, 4, 64, 64),
    "mc3_18": (1, 3, 4, 64, 64),
    "s3d": (1, 3, 16, 224, 224),
}


def _shapes() -> dict[str, tuple[int, ...]]:
    configs = {name: timm.get_pretrained_cfg(name) for name in _TIMM.split()}
    shapes = {name: (1, *(c.input_size if c else (3, 224, 224))) for name, c in configs.items()}
    shapes |= {f"torchvision:{name}": (1, 3, 224, 224) for name in _TORCHVISION.split()}
    return shapes | {f"torchvision:{name}": shape for name, shape in _VIDEO.items()}


@torch.no_grad()
def _error(original: torch.nn.Module, folded: torch.nn.Module, x: torch.Tensor) -> float:
    pairs = zip(tree_leaves(original(x)), tree_leaves(folded(x)), strict=True)
    return max(float((want - got).abs().max() / want.abs().max()) for want, got in pairs)


def _left_by_fx(module: torch.nn.Module) -> object:
    try:
        fused = fuse(copy.deepcopy(module))
    except Exception:
        return "fails"
    layers = dict(fused.named_modules())
    calls = [layers[n.target] if n.op == "call_module" else n.target for n in fused.graph.nodes]
    functional, base = torch.nn.functional.batch_norm, torch.nn.modules.batchnorm._BatchNorm
    return sum(call is functional or isinstance(call, base) for call in calls)


def _guards_of_export(module: torch.nn.Module, shape: tuple[int, ...]) -> object:
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = bnfold.export(module, torch.randn(shape), Path(folder) / "out.onnx")
        except bnfold.BnfoldError as error:
            return "refused: " + " ".join(str(error).split())
    return "; ".join(report.guards) or 0


def _row(name: str, shape: tuple[int, ...]) -> list[object]:
    module = seeded(name, shape)
    try:
        result = bnfold.fold(module, torch.randn(shape))
    except bnfold.BnfoldError as error:
        return [name, "", "", str(error).replace("\n", " "), "", ""]
    # An input and a batch size that bnfold's own check has not seen.
    error_size = _error(module, result.model, torch.randn(3 if len(shape) == 4 else 1, *shape[1:]))
    report = result.report
    return [
        name,
        norms(report, "kept", "folded"),
        _left_by_fx(module),
        norms(report, "kept"),
        f"{error_size:.0e}",
        _guards_of_export(module, shape),
    ]


def _scripts(module: torch.nn.Module) -> bool:
    try:
        torch.jit.script(copy.deepcopy(module))
    except Exception:
        return False
    return True


def _kept_class_row(name: str, shape: tuple[int, ...]) -> list[object]:
    module = seeded(name, shape)
    result = bnfold.fold(module, torch.randn(shape), keep_class=True)
    seals = [text.partition(" could use")[0] for text in result.report.warnings if "a seal" in text]
    scripts = _scripts(module), _scripts(result.model)
    return [name, norms(result.report, "kept"), *scripts, ", ".join(seals)]


def kept_classes() -> None:
    headings = ["With keep_class", "BNs left", "Scripts as it came", "Afterwards", "Sealed for"]
    print_table(headings, (_kept_class_row(name, shape) for name, shape in _shapes().items()))


def main() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = (_row(name, shape) for name, shape in _shapes().items())
        headings = [
            "Model",
            "BNs",
            "Left by torch.fx",
            "Left by bnfold",
            "Error",
            "Export's guards",
        ]
        print_table(headings, rows)
        kept_classes()
        detectors.main()
        families.main()


if __name__ == "__main__":
    main()
