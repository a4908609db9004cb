"""Build small ONNX graphs with BN statistics far from the defaults, for tests and benchmarks."""

from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper


class Net:
    """Any operator is a method: `net.Relu(x)`. Arrays become initializers."""

    def __init__(self, seed=0, dtype=np.float32, opset=17, ir_version=8):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.opset, self.ir_version = np.dtype(dtype), opset, ir_version
        self.nodes, self.inputs, self.initializers = [], [], []
        self.count = 0

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*operands, outputs=1, name=None, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            results = [self.fresh(op.lower()) for _ in range(outputs)]
            node = helper.make_node(op, names, results, name or self.fresh(op), **attributes)
            self.nodes.append(node)
            return results if outputs > 1 else results[0]

        return add

    def fresh(self, stem):
        self.count += 1
        return f"{stem}_{self.count}"

    def info(self, name, shape=None, dtype=None):
        elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, elem_type, shape)

    def input(self, *shape, dtype=None):
        name = f"x{len(self.inputs) or ''}"
        self.inputs.append(self.info(name, shape, dtype))
        return name

    def image(self, channels=4):
        return self.input("n", channels, 8, 8)

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, self.fresh("c")))
        return self.initializers[-1].name

    def signed(self, *shape):
        signs = np.resize([1, -1], np.prod(shape, dtype=int))
        return self.rng.uniform(0.5, 2, shape) * self.rng.permutation(signs).reshape(shape)

    def weight(self, *shape):
        return self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)

    def statistics(self, channels, gamma=None, var=None):
        gamma = self.signed(channels) if gamma is None else np.resize(gamma, channels) * 1.0
        var = self.rng.uniform(0.3, 3, channels) if var is None else np.resize(var, channels)
        return [gamma, self.signed(channels), self.signed(channels) / 2, var]

    def bn(self, x, channels=4, gamma=None, var=None, **attributes):
        return self.BatchNormalization(x, *self.statistics(channels, gamma, var), **attributes)

    def conv(self, x, ins=4, outs=4, kernel=(3, 3), *, pad=True, bias=True, group=1, **attributes):
        if pad and "auto_pad" not in attributes:
            steps = attributes.get("dilations", [1] * len(kernel))
            attributes.setdefault(
                "pads", [k // 2 * d for k, d in zip(kernel, steps, strict=True)] * 2
            )
        biases = [self.signed(outs)] if bias else []
        return self.Conv(
            x, self.weight(outs, ins // group, *kernel), *biases, group=group, **attributes
        )

    def pointwise(self, x, ins=4, outs=4):
        return self.conv(x, ins, outs, (1, 1))

    @contextmanager
    def body(self):
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def model(self, *outputs, functions=()):
        listed = self.initializers if self.ir_version < 4 else []
        inputs = self.inputs + [
            helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in listed
        ]
        results = [onnx.ValueInfoProto(name=o) if isinstance(o, str) else o for o in outputs]
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.initializers)
        model = helper.make_model(
            graph, ir_version=self.ir_version, opset_imports=opsets, functions=functions
        )
        return onnx.shape_inference.infer_shapes(model)


def run(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options).run(None, feed)
