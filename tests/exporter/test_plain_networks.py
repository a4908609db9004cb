"""A plain network is traced once, and gets the file that torch's second trace would lead to."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import ExportedProgram

import bnfold
from bnfold.exporter import plain_networks
from tests.exporter.test_attempts import assert_right
from tests.modules import Custom, bn, conv, image, needs_newer_torch, trained

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def second_traces(monkeypatch):
    programs, decompose = [], ExportedProgram.run_decompositions

    def counted(program, *args, **kwargs):
        programs.append(program)
        return decompose(program, *args, **kwargs)

    monkeypatch.setattr(ExportedProgram, "run_decompositions", counted)
    return programs


def every_plain_operator(m, x):
    y = m.bn(m.conv(x)).relu_()
    y = F.hardswish(m.bare(m.wide(y)).add_(y, alpha=2), inplace=True)
    gate = F.hardsigmoid(y.mean((2, 3), keepdim=True), inplace=True)
    y = F.leaky_relu_((y + x).mul_(gate), 0.2)
    pooled = F.max_pool2d(y, 3, 2, 1), F.avg_pool2d(F.silu(y * 2, inplace=True), 3, 2, 1)
    y = F.dropout(F.hardtanh_(torch.cat(pooled, 1), -1, 3), training=False, inplace=True)
    y = F.dropout(F.adaptive_avg_pool2d(y, 1).flatten(1), training=False)
    return m.last(m.linear(y)), (y + 1).sigmoid_()


def graph_without_names(path):
    graph = onnx.load(path).graph
    sources = {t.name: onnx.numpy_helper.to_array(t).tolist() for t in graph.initializer}
    sources |= {name: index for index, node in enumerate(graph.node) for name in node.output}
    nodes = [
        (
            node.op_type,
            [sources.get(name, name) for name in node.input],
            # It only matters for a size of zero.
            [item for item in node.attribute if item.name != "allowzero"],
        )
        for node in graph.node
    ]
    return nodes, list(graph.input), list(graph.output)


# torch 2.9's own file computes the size of a dynamic batch, where ours has -1.
@pytest.mark.parametrize(
    "dynamic", ["none", *(pytest.param(axes, marks=needs_newer_torch) for axes in ("batch", "all"))]
)
def test_one_trace_gives_the_same_file_and_report(path, second_traces, monkeypatch, dynamic):
    layers = {"conv": conv(), "bn": bn(), "wide": conv(bias=True), "bare": bn(affine=False)}
    layers |= {"linear": nn.Linear(8, 5), "last": nn.BatchNorm1d(5, eps=0.1)}
    model = trained(Custom(every_plain_operator, **layers))
    report = bnfold.export(model, image(), path, dynamic=dynamic)
    assert (report.exporter, second_traces) == ("torch.export", [])
    graph = graph_without_names(path)

    monkeypatch.setattr(plain_networks, "_is_plain", lambda program: False)
    usual = bnfold.export(model, image(), path, dynamic=dynamic, verify=False)
    assert len(second_traces) == 1
    assert (graph, report.layers) == (graph_without_names(path), usual.layers)


def seen_through_a_view(m, x):
    y = m.bn(m.conv(x))
    flat = y.flatten(1)
    return y.relu_(), flat


def adds_a_wider_type(m, x):
    return m.bn(m.conv(x)).add_(m.offset)


def pools_to_a_grid(m, x):
    return F.adaptive_avg_pool2d(m.bn(m.conv(x)), 2)


def uses_the_batch_statistics(m, x):
    return F.batch_norm(m.bn(m.conv(x)), None, None, training=True)


@pytest.mark.parametrize(
    "forward", [seen_through_a_view, adds_a_wider_type, pools_to_a_grid, uses_the_batch_statistics]
)
def test_what_no_swap_can_express_is_left_to_torch(path, second_traces, forward):
    offset = nn.Parameter(torch.tensor([0.5], dtype=torch.float64))
    model = trained(Custom(forward, conv=conv(), bn=bn(), offset=offset))
    bnfold.export(model, image(), path, verify=False)
    assert len(second_traces) == 1
    assert_right(path, model, image(3))
