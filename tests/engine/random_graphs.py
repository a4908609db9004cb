"""Random graphs of every operator that has a rule. Sizes are few, so that axes get mixed up."""

import math

import numpy as np

from tests.engine.foldable import batch_to_space, space_to_batch
from tests.engine.passes.test_hard_swish import GATES, SWISHES
from tests.features import INFERS_GROUP_NORM, RUNS_DEFORM_CONV
from tests.nets import Net

# Each keeps the shape, and lets any scale and any shift pass both ways.
OPEN = (
    lambda n, x, c: n.Neg(n.Dropout(x)),
    lambda n, x, c: n.Cast(n.Neg(n.Cast(x, to=11)), to=1),
    lambda n, x, c: n.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda n, x, c: n.Slice(x, [-1], [-c - 1], [1], [-1]),
    lambda n, x, c: n.Slice(n.Pad(x, [0, 0, 0, 1, 0, 0, 0, 0], mode="edge"), [0], [-1], [3]),
    lambda n, x, c: n.Transpose(n.Transpose(x, perm=[0, 2, 3, 1]), perm=[0, 3, 1, 2]),
    lambda n, x, c: n.Squeeze(n.Unsqueeze(x, [2]), [2]),
    lambda n, x, c: n.ReduceMean(n.Concat(y := n.Unsqueeze(x, [4]), y, axis=4), [4], keepdims=0),
)


class RandomGraph:
    def __init__(self, seed):
        self.net = Net(seed, opset=21, ir_version=10)
        self.rng = self.net.rng
        shape = (2, self.pick(2, 4), self.pick(2, 4), 4)
        declared = ("n", *shape[1:]) if self.pick(True, False) else shape
        self.shapes = {self.net.input(*declared): shape}
        # The BNs that are known to have an exact fold.
        self.foldable = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def operand(self, fits):
        """Mostly the newest tensor, for depth, and else any, for fan-out."""
        names = [name for name, shape in self.shapes.items() if fits(shape)]
        if not names:
            raise LookupError
        name = names[-1] if self.rng.random() < 0.65 else self.pick(*names)
        return name, self.shapes[name]

    def grow(self, step):
        try:
            results = getattr(self, step)()
        except LookupError:
            return
        self.shapes.update(results)

    def model(self):
        read = {name for node in self.net.nodes for name in node.input}
        written = [name for node in self.net.nodes for name in node.output if name in self.shapes]
        outputs = [name for name in written if name not in read or self.rng.random() < 0.04]
        infos = [self.net.info(name, [None] * len(self.shapes[name])) for name in outputs]
        return self.net.model(*infos)

    def any(self):
        return self.operand(lambda shape: True)

    def image(self):
        return self.operand(lambda shape: len(shape) == 4)

    def factors(self, count):
        values = self.net.signed(count)
        kind = self.pick("signed", "positive", "positive", "zero")
        return (
            np.abs(values)
            if kind == "positive"
            else values * (np.arange(count) > 0 if kind == "zero" else 1)
        )

    def bn(self):
        x, shape = self.any()
        return {self.net.bn(x, shape[1], self.factors(shape[1])): shape}

    def planted(self):
        """A BN and a layer with nothing but open nodes between them, in either order."""
        x, (batch, channels, *sides) = self.image()
        net, is_behind = self.net, self.pick(True, False)
        self.foldable.append(name := net.fresh("planted"))
        y = net.conv(x, channels, channels) if is_behind else net.bn(x, channels, name=name)
        for _ in range(self.pick(0, 1, 2, 3)):
            y = self.pick(*OPEN)(net, y, channels)
        y = net.bn(y, channels, name=name) if is_behind else net.pointwise(y, channels, channels)
        return {net.Tanh(y): (batch, channels, *sides)}

    def arithmetic(self):
        x, shape = self.any()
        op, axis = self.pick("Mul", "Add", "Sub", "Div"), self.pick(None, 1, 1, len(shape) - 1)
        values = (self.factors if op == "Mul" else self.net.signed)(shape[axis] if axis else 1)
        constant = values.reshape([-1] + [1] * (len(shape) - axis - 1) if axis else [])
        operands = (x, constant) if op == "Div" else self.pick((x, constant), (constant, x))
        return {getattr(self.net, op)(*operands): shape}

    def conv(self, x=None, outs=None, stride=None):
        x, (n, c, h, w) = (x, self.shapes[x]) if x else self.image()
        outs, stride = outs or self.pick(2, 4), stride or self.pick(1, 1, 2)
        kernel = self.pick((1, 1), (1, 1), (3, 3), (1, 3), (3, 1))
        group = self.pick(1, math.gcd(c, outs), math.gcd(c, outs, 2))
        settings = {"strides": [stride] * 2, "dilations": [self.pick(1, 1, 2)] * 2}
        if self.rng.random() < 0.15:
            kernel = self.pick(kernel, (2, 2))
            settings |= {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER"), "dilations": [1, 1]}
        y = self.net.conv(x, c, outs, kernel, bias=self.pick(True, False), group=group, **settings)
        return {y: (n, outs, -(-h // stride), -(-w // stride))}

    def conv_transpose(self):
        x, (n, c, h, w) = self.image()
        group = self.pick(1, math.gcd(c, 2))
        weight = self.net.weight(c, 4 // group, 2, 2)
        return {self.net.ConvTranspose(x, weight, group=group): (n, 4, h + 1, w + 1)}

    def one_layer(self, x, channels):
        (y,) = self.conv(x, channels, 1)
        return y

    def pooled(self, x, channels):
        x = self.pick(
            x, x, self.net.conv(x, channels, channels, (1, 1), bias=self.pick(True, False))
        )
        counts = self.pick(0, 1, 1)
        return self.net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counts)

    def row(self, x, channels):
        """Pointwise and then 3x3, with the padding ahead of both or between them."""
        net, wide, is_ahead = self.net, self.pick(2, 8), self.pick(True, False)
        by_node = is_ahead and self.pick(True, False)
        x = net.Pad(x, [0, 0, 1, 1] * 2) if by_node else x
        pads = [int(is_ahead and not by_node)] * 4
        y = net.conv(x, channels, wide, (1, 1), bias=self.pick(True, False), pads=pads)
        y = self.pick(lambda: y, lambda: net.bn(y, wide))()
        return net.conv(
            y, wide, channels, pad=not is_ahead, group=math.gcd(channels, self.pick(1, 2))
        )

    def expanded(self):
        x, shape = self.image()
        return {self.row(x, shape[1]): shape}

    def deformable(self):
        x, (n, c, h, w) = self.image()
        offsets, bias = (
            self.net.Sin(self.net.pointwise(x, c, 18)),
            self.pick([], [self.net.signed(2)]),
        )
        y = self.net.DeformConv(x, self.net.weight(2, c, 3, 3), offsets, *bias, pads=[1] * 4)
        return {y: (n, 2, h, w)}

    def einsum(self):
        x, shape = self.any()
        labels, axis = "abcde"[: len(shape)], self.pick(*range(1, len(shape)))
        order = self.pick(range(len(shape)), [0, *range(len(shape) - 1, 0, -1)])
        result = "".join("o" if i == axis else labels[i] for i in order)
        equation = f"{labels},o{labels[axis]}->{result}"
        y = self.net.Einsum(x, self.net.weight(4, shape[axis]), equation=equation)
        return {y: tuple(4 if i == axis else shape[i] for i in order)}

    def embedding(self):
        """Its indices come from the input, since a rounding error would move any others."""
        x, (n, c, h, _) = next(iter(self.shapes.items()))
        return {
            self.net.Gather(self.net.weight(4, 4), self.net.ArgMax(x, axis=3, keepdims=0)): (
                n,
                c,
                h,
                4,
            )
        }

    def norm(self):
        x, shape = self.operand(lambda shape: len(shape) > 2 and shape[-1] != 1)
        op = self.pick("Layer", "Instance", *["Group"] * INFERS_GROUP_NORM)
        count, more = shape[-1 if op == "Layer" else 1], {"num_groups": 1} if op == "Group" else {}
        parameters = self.net.signed(count), self.net.signed(count)
        return {getattr(self.net, f"{op}Normalization")(x, *parameters, epsilon=0.5, **more): shape}

    def hard_swish(self):
        x, shape = self.any()
        if self.pick(True, False):
            return {self.pick(*SWISHES.values())(self.net, x): shape}
        return {self.pick(*GATES.values())(self.net, x): shape}

    def branches(self):
        x, shape = self.image()
        total = x if self.pick(True, False) else self.net.bn(x, shape[1])
        for _ in range(self.pick(1, 2, 3)):
            term = self.pick(self.one_layer, self.one_layer, self.row, self.pooled)(x, shape[1])
            term = self.net.bn(term, shape[1]) if self.pick(True, False) else term
            operands = self.pick((total, term), (term, total))
            total = self.pick(self.net.Add, self.net.Add, self.net.Sub)(*operands)
        return {total: shape}

    def dense(self):
        x, shape = self.any()
        weight = self.net.weight(4, shape[-1])
        if len(shape) == 2 and self.pick(True, False):
            is_fixed = self.net.inputs[0].type.tensor_type.shape.dim[0].dim_value
            bias = self.net.signed(*self.pick((4,), (2, 1), (2, 4)) if is_fixed else (4,))
            y = self.net.Gemm(x, weight, bias, transB=1, alpha=0.7, beta=-1.5)
        elif len(shape) > 2 and self.rng.random() < 0.3:
            return {self.net.MatMul(self.net.weight(4, shape[-2]), x): (*shape[:-2], 4, shape[-1])}
        else:
            y = self.net.MatMul(x, weight.T)
        return {y: (*shape[:-1], 4)}

    def recurrent(self):
        x, (n, steps, width) = self.operand(lambda shape: len(shape) == 3)
        op, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        weights = [0.4 * self.net.weight(1, 2 * gates, size) for size in (width, 2)]
        weights += self.pick([], [self.net.signed(1, 4 * gates)])
        y = getattr(self.net, op)(self.net.Transpose(x, perm=[1, 0, 2]), *weights, hidden_size=2)
        return {self.net.Transpose(y, perm=[2, 1, 0, 3]): (n, 1, steps, 2)}

    def unary(self):
        x, shape = self.any()
        op = self.pick("Relu", "LeakyRelu", "PRelu", "Clip", "Identity", "Dropout", "Neg", "Tanh")
        more = {"PRelu": [np.array([0.3])], "Clip": [np.array(0.0)]}.get(op, [])
        return {getattr(self.net, op)(x, *more): shape}

    def combine(self):
        a, shape = self.any()

        def broadcasts(other):
            return len(other) == len(shape) and all(
                m in (n, 1) for m, n in zip(other, shape, strict=True)
            )

        op = self.pick("Add", "Add", "Sub", "Sum", "Mul")
        names = [name for name, other in self.shapes.items() if broadcasts(other)]
        others = [self.pick(*names) for _ in range(2 if op == "Sum" else 1)]
        return {getattr(self.net, op)(a, *others): shape}

    def concat(self):
        a, shape = self.operand(lambda shape: math.prod(shape) < 400)
        axis = self.pick(1, 1, len(shape) - 1)

        def without(dims):
            return len(dims), dims[:axis], dims[axis + 1 :]

        b = self.pick(*(n for n, other in self.shapes.items() if without(other) == without(shape)))
        size = shape[axis] + self.shapes[b][axis]
        return {self.net.Concat(a, b, axis=axis): (*shape[:axis], size, *shape[axis + 1 :])}

    def cut(self):
        x, shape = self.any()
        axis = self.pick(1, 1, len(shape) - 1)
        size = shape[axis]
        if size < 2:
            raise LookupError
        if self.pick(True, False):
            sizes = [size // 2, size - size // 2]
            parts = self.net.Split(x, sizes, axis=axis, outputs=2)
        else:
            start, end, step = self.pick((1, size, 1), (0, size, 2), (-1, -size - 1, -1))
            sizes = [len(range(size)[start:end:step])]
            parts = [self.net.Slice(x, [start], [end], [axis], [step])]
        return {
            y: (*shape[:axis], n, *shape[axis + 1 :]) for y, n in zip(parts, sizes, strict=True)
        }

    def pool(self):
        x, shape = self.image()
        op = self.pick("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
        if op.startswith("Global"):
            return {getattr(self.net, op)(x): (*shape[:2], 1, 1)}
        counts = {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
        return {getattr(self.net, op)(x, kernel_shape=[3, 3], pads=[1] * 4, **counts): shape}

    def reduce(self):
        x, shape = self.operand(lambda shape: len(shape) > 2)
        axis, keep = self.pick(*range(1, len(shape))), self.pick(0, 1)
        op = self.pick(
            self.net.ReduceMean, self.net.ReduceMax, self.net.ReduceMin, self.net.ReduceSum
        )
        return {op(x, [axis], keepdims=keep): (*shape[:axis], *[1] * keep, *shape[axis + 1 :])}

    def resize(self):
        x, shape = self.operand(lambda shape: len(shape) == 4 and math.prod(shape) < 300)
        mode, scales = self.pick(("linear", (1, 1, 2, 2)), ("nearest", (1, 2, 1, 1)))
        y = self.net.Resize(x, "", np.array(scales, float), mode=mode)
        return {y: tuple(n * s for n, s in zip(shape, scales, strict=True))}

    def resampled(self):
        """A wide pointwise layer beside a change of resolution."""
        x, (n, c, h, w) = self.operand(lambda shape: len(shape) == 4 and math.prod(shape) < 300)
        net, wide, outs = self.net, self.pick(64, 128), self.pick(2, 4, 64)
        coarse = net.Tanh(net.pointwise(x, c, wide))
        if self.pick(True, False, False):
            pooled = net.GlobalAveragePool(net.pointwise(coarse, wide, 64))
            return {net.pointwise(net.Tanh(pooled), 64, 2): (n, 2, 1, 1)}
        mode = self.pick("nearest", "linear", "cubic")
        sizes = net.Concat(net.Shape(coarse, end=2), np.array([2 * h, 3 * w]), axis=0)
        how = self.pick([np.array([1.0, 1, 2, 3])], ["", sizes])
        y = net.Resize(coarse, "", *how, mode=mode)
        if self.pick(True, False):
            fine = net.Resize(x, "", np.array([1.0, 1, 2, 3]))
            y, wide = net.Concat(*self.pick((y, fine), (fine, y)), axis=1), wide + c
        return {
            net.pointwise(net.Tanh(net.pointwise(y, wide, outs)), outs, 2): (n, 2, 2 * h, 3 * w)
        }

    def shuffle(self):
        x, (n, c, h, w) = self.operand(lambda shape: len(shape) == 4 and shape[1] % 2 == 0)
        grouped = self.net.Reshape(x, [0, *self.pick((2, c // 2), (c // 2, 2)), h, w])
        order = self.pick([0, 2, 1, 3, 4], [0, 2, 1, 3, 4], [0, 2, 1, 4, 3])
        y = self.net.Reshape(self.net.Transpose(grouped, perm=order), [0, c, h, w])
        return {y: (n, c, h, w)}

    def shuffled_units(self):
        """Other steps may read the tensors on the way."""
        x, (n, c, h, w) = self.image()
        net, half, found = self.net, self.pick(2, 3, 6), {}
        passing, other = (net.Relu(net.pointwise(x, c, half)) for _ in range(2))
        for _ in range(self.pick(1, 2, 3)):
            y = net.Tanh(net.conv(other, half, half, group=self.pick(1, 1, 1, half)))
            joined = net.Reshape(net.Concat(passing, y, axis=1), [0, 2, half, h * w])
            x = net.Reshape(net.Transpose(joined, perm=[0, 2, 1, 3]), [0, 2 * half, h, w])
            passing, other = net.Split(x, [half, half], axis=1, outputs=2)
            found |= {y: (n, half, h, w), x: (n, 2 * half, h, w)}
        return found | {net.pointwise(x, 2 * half): (n, 4, h, w)}

    def strided(self):
        x, (n, c, h, w) = self.image()
        net, (down, across) = self.net, self.pick((2, 2), (1, 2), (3, 2))
        if self.pick(True, False):
            x = net.Relu(self.pick(net.Add, net.Sub, net.Mul)(net.conv(x, c, c), x))
        readers = (
            net.conv(x, c, 4, (1, 1), strides=(down, across)) for _ in range(self.pick(1, 2))
        )
        return dict.fromkeys(readers, (n, 4, -(-h // down), -(-w // across)))

    def tokens(self):
        """A dense layer, its result as an image, and a pointwise layer."""
        x, (n, steps, width) = self.operand(lambda shape: len(shape) == 3)
        y = self.net.MatMul(x, self.net.weight(width, 4))
        y = self.pick(lambda: self.net.Transpose(y, perm=[0, 2, 1]), lambda: y)()
        return {self.net.pointwise(self.net.Reshape(y, [0, 4, steps, 1])): (n, 4, steps, 1)}

    def neighbours(self):
        x, shape = self.any()
        axis = self.pick(1, len(shape) - 1)
        picked = self.net.Gather(x, self.rng.integers(shape[axis], size=shape[axis]), axis=axis)
        index = self.net.Expand(self.rng.integers(shape[axis], size=shape[1:]), self.net.Shape(x))
        start = self.pick(self.net.ConstantOfShape(self.net.Shape(x)), x)
        return {self.net.ScatterElements(start, index, picked, axis=axis, reduction="add"): shape}

    def normalized(self):
        x, (n, c, h, w) = self.image()
        weight = self.net.constant(self.net.weight(4, c, 1, 1))
        weight = self.net.Div(weight, self.net.ReduceL2(weight, [1, 2, 3]))
        return {self.net.Conv(x, weight): (n, 4, h, w)}

    def pad(self):
        x, shape = self.any()
        axis = self.pick(1, len(shape) - 1, len(shape) - 1)
        amounts = [int(i == axis) for i in range(len(shape))]
        mode, fill = self.pick(("edge", []), ("constant", []), ("constant", [np.array(1.5)]))
        y = self.net.Pad(x, amounts * 2, *fill, mode=mode)
        return {y: tuple(n + 2 * more for n, more in zip(shape, amounts, strict=True))}

    def pixel_shuffle(self):
        x, (n, c, h, w) = self.image()
        if c % 4 == 0 and self.pick(True, True, False):
            y = self.net.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD"))
            return {y: (n, c // 4, 2 * h, 2 * w)}
        if h % 2 or w % 2:
            raise LookupError
        if self.pick(True, False):
            return {
                batch_to_space(self.net, self.net.pointwise(space_to_batch(self.net, x), c, 2)): (
                    n,
                    2,
                    h,
                    w,
                )
            }
        return {self.net.SpaceToDepth(x, blocksize=2): (n, 4 * c, h // 2, w // 2)}

    def transpose(self):
        x, shape = self.any()
        order = [0, *(1 + self.rng.permutation(len(shape) - 1)).tolist()]
        return {self.net.Transpose(x, perm=order): tuple(shape[axis] for axis in order)}

    def reshape(self):
        x, (n, *rest) = self.any()
        kind, total = (
            self.pick("Flatten", "Unsqueeze", "Squeeze", "Reshape", "Reshape"),
            math.prod(rest),
        )
        if kind == "Flatten":
            return {self.net.Flatten(x): (n, total)}
        if kind == "Unsqueeze" and len(rest) < 3:
            return {self.net.Unsqueeze(x, [-1]): (n, *rest, 1)}
        if kind == "Squeeze" and rest[-1] == 1 and len(rest) > 1:
            return {self.net.Squeeze(x, [-1]): (n, *rest[:-1])}
        dims = []
        for _ in range(self.pick(1, 2)):
            dims.append(self.pick(*(d for d in range(1, 9) if total // math.prod(dims) % d == 0)))
        dims.append(total // math.prod(dims))
        return {self.net.Reshape(x, [self.pick(0, -1), *dims]): (n, *dims)}


# Layers and BNs are listed more than once, so that most graphs have something to fold.
STEPS = (
    *["bn"] * 5, *["conv"] * 4, *["arithmetic", "combine", "dense"] * 2, "conv_transpose",
    "branches", "recurrent", "unary", "concat", "cut", "pool", "reduce", "resize", "pad",
    "pixel_shuffle", "transpose", "reshape", "planted", "planted", "expanded",
    *["deformable"] * RUNS_DEFORM_CONV, "einsum", "embedding", "norm", "hard_swish",
    "resampled", "tokens", "neighbours", "normalized", "shuffle", "shuffled_units", "strided",
)  # fmt: skip


def random_model(seed, steps):
    """A model, and the names of the BNs in it that must fold."""
    graph = RandomGraph(seed)
    for step in ("conv", *steps):
        graph.grow(step)
    return graph.model(), graph.foldable
