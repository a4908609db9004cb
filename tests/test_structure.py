"""The layout that docs/design.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from bnfold.cli import main
from bnfold.onnx_model.fold.reader import RULES as ONNX_RULES
from bnfold.torch_model.fold.reader import RULES as TORCH_RULES

ROOT = Path(__file__).parent.parent


def parsed(package):
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in (ROOT / package).rglob("*.py")
    }


TREES = parsed("bnfold")


def imports(tree):
    """Wherever they stand: in a function, or for the type checker alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


IMPORTS = {name: set(imports(tree)) & TREES.keys() for name, tree in TREES.items()}
# Any package may import these.
PLAIN = "arrays errors files options report"
MAY_IMPORT = {
    "cli": "api",
    "float16": "inputs onnx_model runtime",
    "api": "engine exporter float16 guards inputs onnx_model runtime targets torch_model "
    "verification",
    "targets": "onnx_model runtime",
    "report": "engine",
    "engine": "",
    "onnx_model": "engine inputs",
    "torch_model": "engine guards inputs",
    "guards": "onnx_model torch_model",
    "exporter": "engine guards inputs onnx_model torch_model",
    "inputs": "torch_model",
    "runtime": "guards inputs onnx_model torch_model",
    "verification": "inputs onnx_model runtime torch_model",
    "nn": "torch_model",
}


def members(package):
    return [name for name in TREES if name.split(".")[1:2] == [package]]


def reached_from(modules):
    reached, pending = set(), list(modules)
    while pending:
        new = IMPORTS[pending.pop()] - reached
        reached |= new
        pending += new
    return reached


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    used = {name.split(".")[1] for module in members(package) for name in IMPORTS[module]}
    assert used <= {package, *PLAIN.split(), *MAY_IMPORT[package].split()}


def test_there_is_no_import_circle():
    def at_run_time(tree):
        typing = [n for n in tree.body if ast.unparse(n).startswith("if TYPE_CHECKING")]
        return {name for n in tree.body if n not in typing for name in imports(n)} & TREES.keys()

    order = TopologicalSorter({name: at_run_time(tree) for name, tree in TREES.items()})
    assert len(list(order.static_order())) == len(TREES)


def test_the_report_has_no_circle_even_for_the_type_checker():
    own = set(members("report"))
    order = TopologicalSorter({name: IMPORTS[name] & own for name in own})
    assert len(list(order.static_order())) == len(own)


def test_the_torchscript_path_is_behind_one_function():
    inside = {name for name in TREES if name.startswith("bnfold.exporter.torchscript")}
    used = {name for module in TREES.keys() - inside for name in IMPORTS[module]}
    assert used & inside == {"bnfold.exporter.torchscript"}


def test_the_exporter_does_not_know_the_judge():
    assert reached_from(members("exporter")).isdisjoint(members("verification"))


@pytest.mark.parametrize("top", ["benchmarks", "bnfold", "docs", "tests"])
def test_no_folder_has_over_16_files(top):
    files = Counter(path.parent for end in ("py", "md") for path in (ROOT / top).rglob(f"*.{end}"))
    assert max(files.values()) <= 16


def test_the_check_does_not_reach_the_engine_even_by_way_of_others():
    assert reached_from(members("verification")).isdisjoint(members("engine"))


def test_the_engine_knows_no_format_and_no_flag():
    for tree in map(TREES.get, members("engine")):
        assert {name.split(".")[0] for name in imports(tree)}.isdisjoint(["onnx", "torch", "click"])
        assert not re.search(r"--[a-z]|keep_class", ast.unparse(tree))


def test_only_the_command_names_flags():
    def flags(tree):
        texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        return [text for text in texts if isinstance(text, str) and text_has_flag(text)]

    def text_has_flag(text):
        return re.search(rf"--({'|'.join(names)})\b", text)

    options = (option for command in main.commands.values() for option in command.params)
    names = {flag[2:] for option in options for flag in option.opts if flag.startswith("--")}
    naming = {name for name, tree in TREES.items() if flags(tree)}
    assert naming - set(members("cli")) == {"bnfold.report.spelling"}


def test_torchs_private_names_are_in_one_file():
    def is_private(node, own):
        if isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            return any(re.match(r"torch\b.*\._[a-zA-Z]", path) for path in paths)
        is_foreign = isinstance(node, ast.Attribute) and node.attr not in own
        return is_foreign and re.fullmatch(r"_[a-z]\w*", node.attr) and node.attr != "_replace"

    def own_names(tree):
        nodes = list(ast.walk(tree))
        stored = (n for n in nodes if isinstance(n, ast.Attribute | ast.Name))
        stored = (ast.unparse(n) for n in stored if isinstance(n.ctx, ast.Store))
        functions = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        return functions | {name.removeprefix("self.") for name in stored}

    own = {name: own_names(tree) for name, tree in TREES.items()}
    users = {n for n, tree in TREES.items() if any(is_private(x, own[n]) for x in ast.walk(tree))}
    assert users == {"bnfold.torch_model.compat.internals"}


def test_benchmarks_do_not_import_tests():
    used = {name for tree in parsed("benchmarks").values() for name in imports(tree)}
    assert "bnfold" in used
    assert not [name for name in used if name.split(".")[0] == "tests"]


# ONNX operators, and the ATen operations that do the same.
TWINS = {
    "BatchNormalization InstanceNormalization": "batch_norm instance_norm",
    "GroupNormalization LayerNormalization RMSNormalization": r"(native_)?(group|layer|rms)_norm",
    "Add Sum Sub Mul Div Neg": "add r?sub mul div neg",
    "Conv ConvTranspose": r"_?convolution conv(_transpose)?\dd",
    "DeformConv": r"deform_conv2d.*",
    "Gemm MatMul Einsum": "linear matmul (add)?mm einsum",
    "Clip Min Max HardSigmoid": "clamp clip hardtanh relu6 hardsigmoid",
    "LSTM GRU RNN": r"lstm gru rnn_\w+",
    "Identity Cast Dropout": "alias clone contiguous detach to type_as (feature_)?dropout",
    "Relu LeakyRelu PRelu": "(leaky_|p)?relu",
    "Elu Gelu HardSwish Mish": "elu gelu hardswish mish silu",
    "Sigmoid Softplus Tanh": "sigmoid softplus tanh",
    "AveragePool MaxPool GlobalAveragePool GlobalMaxPool": r"(adaptive_)?(avg|max)_pool\dd",
    "ReduceMean ReduceMax ReduceMin ReduceSum Gather": "mean a?max a?min sum select embedding",
    "Resize Upsample": r"upsample_\w+",
    "GatherND ScatterND ScatterElements": "index(_select|_add)? scatter_(add|reduce)",
    "Pad": "pad constant_pad_nd",
    "Transpose": "permute transpose swap(axes|dims) move(dim|axis) t mT numpy_T",
    "Reshape Flatten Squeeze Unsqueeze": "(_unsafe_)?view (view|reshape)_as reshape (un)?flatten",
    "Squeeze Unsqueeze": "(un)?squeeze",
    "DepthToSpace SpaceToDepth": "pixel_(un)?shuffle",
    "Concat Split Slice": "(con)?cat split(_with_sizes)? chunk slice",
    "QuantizeLinear DequantizeLinear": r"fake_quantize_\w+ fused_moving_avg_obs_fake_quant",
    "Shape Size": "sym_size sym_numel zeros_like new_zeros",
}


def test_the_operators_that_only_one_format_has():
    onnx_ops, patterns = (" ".join(side).split() for side in (TWINS, TWINS.values()))
    assert ONNX_RULES.keys() ^ set(onnx_ops) == {
        "DynamicQuantizeLinear",
        "MeanVarianceNormalization",
    }
    assert [op for op in TORCH_RULES if not any(re.fullmatch(p, op) for p in patterns)] == []
    assert [p for p in patterns if not any(re.fullmatch(p, op) for op in TORCH_RULES)] == []
