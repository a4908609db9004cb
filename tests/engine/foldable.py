"""Graphs in which every BN can fold, and the pieces that they are made of."""

import numpy as np
import pytest

from tests.features import RUNS_DEFORM_CONV

POSITIVE = [0.6, 1.7, 0.9, 1.3]
PRUNED = [0, 1.7, -0.9, 1.3]


def channels(values):
    return np.reshape(values, (-1, 1, 1))


def stream(n):
    return n.conv(n.image())


def shuffle(n, x):
    y = n.Transpose(n.Reshape(x, [0, 2, 2, 8, 8]), perm=[0, 2, 1, 3, 4])
    return n.Reshape(y, [-1, 4, 8, 8])


def tokens_through_a_flat_batch(n):
    y = n.MatMul(n.input("n", "t", 3), n.weight(3, 4))
    return n.Reshape(n.bn(n.Reshape(y, [-1, 4])), n.Shape(y))


def recurrent(op, gates, with_bias):
    def make(n):
        steps = n.Transpose(n.bn(n.input("n", 4, 5)), perm=[2, 0, 1])
        weights = [n.weight(2, 3 * gates, 4), n.weight(2, 3 * gates, 3)]
        weights += [n.signed(2, 6 * gates)] * with_bias
        return getattr(n, op)(steps, *weights, hidden_size=3, direction="bidirectional")

    return make


def face_blocks(n):
    x = stream(n)
    for _ in range(3):
        x = n.Add(n.conv(n.PRelu(n.conv(n.bn(x)), np.array([0.2]))), x)
    return n.Gemm(n.Flatten(n.bn(x)), n.weight(256, 3))


def preactivated(n, gammas):
    x = stream(n)
    for gamma in gammas[:-1]:
        x = n.Add(x, n.conv(n.Relu(n.bn(x, gamma=gamma))))
    return n.pointwise(n.Relu(n.bn(x, gamma=gammas[-1])))


def pad(n, x, mode="constant", fill=()):
    return n.Pad(x, [0, 0, 1, 1] * 2, *fill, mode=mode)


def space_to_batch(n, x, op="SpaceToDepth"):
    """How TensorFlow starts a dilated convolution."""
    y = getattr(n, op)(n.Transpose(x, perm=[1, 0, 2, 3]), blocksize=2)
    return n.Transpose(y, perm=[1, 0, 2, 3])


def batch_to_space(n, x):
    return space_to_batch(n, x, "DepthToSpace")


def group_norm(n):
    y = n.GroupNormalization(n.image(), n.signed(4), n.signed(4), num_groups=2)
    return [n.info(n.bn(y), ["n", 4, 8, 8])]


def deformable(n, x, *bias):
    if not RUNS_DEFORM_CONV:
        pytest.skip("needs onnxruntime 1.25")
    offsets, mask = n.conv(n.image(), 4, 18), n.Sigmoid(n.conv(n.image(), 4, 9))
    return n.DeformConv(
        x, n.weight(4, 2, 3, 3), offsets, *bias or [""], mask, pads=[1] * 4, group=2
    )


def einsum(equation, *shape):
    return lambda n: n.bn(n.Einsum(n.input("n", *shape), n.weight(4, 4), equation=equation))


def embedding(n):
    return n.Gather(n.weight(7, 4), n.ArgMax(n.input("n", 7), axis=1, keepdims=0))


def written_out_layer_norm(n, x):
    x = n.Sub(x, n.ReduceMean(x, axes=[-1]))
    variance = n.ReduceMean(n.Pow(x, np.array(2.0)), axes=[-1])
    return n.Add(n.Mul(n.Div(x, n.Sqrt(n.Add(variance, np.array(1e-5)))), n.signed(4)), n.signed(4))


def in_opset(opset, make):
    def in_newer(n):
        n.opset, n.ir_version = opset, 10
        return make(n)

    return in_newer


FOLDS = {
    "conv 1-D": lambda n: n.bn(n.conv(n.input("n", 3, 8), 3, 4, (3,))),
    "conv 3-D": lambda n: n.bn(n.conv(n.input("n", 3, 4, 4, 4), 3, 4, (3, 1, 3), bias=False)),
    "conv, grouped and dilated": lambda n: n.bn(n.conv(n.image(), group=2, dilations=[2, 2])),
    "transposed, square": lambda n: n.bn(n.ConvTranspose(n.image(), n.weight(4, 4, 3, 3))),
    "transposed, grouped": lambda n: n.bn(
        n.ConvTranspose(n.image(6), n.weight(6, 2, 3, 3), group=2)
    ),
    "gemm": lambda n: n.bn(
        n.Gemm(n.input("n", 4), n.weight(4, 4), n.signed(1), alpha=0.5, beta=-2.0)
    ),
    "gemm with beta 0": lambda n: n.bn(n.Gemm(n.input("n", 4), n.weight(4, 4), transB=1, beta=0.0)),
    "gemm, transposed input": lambda n: n.Gemm(
        n.Transpose(n.bn(n.input("n", 4))), n.weight(4, 4), transA=1
    ),
    "matmul": lambda n: n.bn(n.MatMul(n.input("n", 3), n.weight(3, 4))),
    "matmul with bias": lambda n: n.bn(
        n.Add(n.signed(4), n.MatMul(n.input("n", 3), n.weight(3, 4)))
    ),
    "matmul from the left": lambda n: n.bn(n.MatMul(n.weight(4, 3), n.input("n", 3, 4))),
    "pruned channel": lambda n: n.bn(stream(n), gamma=PRUNED, var=[1, 0, 6e-45, 2]),
    "all gammas zero": lambda n: [n.Add(n.bn(n.conv(x := n.image()), gamma=0), n.Sin(x))],
    "epsilon": lambda n: n.bn(stream(n), epsilon=0.5),
    "written out": lambda n: n.Add(
        n.Div(n.Sub(stream(n), channels(n.signed(4))), n.Sqrt(channels(POSITIVE))),
        channels(n.signed(4)),
    ),
    "constant first": lambda n: n.Sub(channels(n.signed(4)), n.Mul(np.array(3.0), stream(n))),
    "input normalization": lambda n: n.conv(
        n.Div(n.Sub(n.image(), channels(POSITIVE)), np.array(0.2)), pad=False
    ),
    "add": lambda n: n.bn(n.Add(stream(n), stream(n))),
    "sub": lambda n: n.bn(n.Sub(n.conv(n.image(), bias=False), stream(n))),
    "sum of one tensor twice": lambda n: n.bn(n.Sum(y := stream(n), stream(n), y)),
    "concat": lambda n: n.bn(n.Concat(n.conv(x := n.image(), 4, 1), n.conv(x, 4, 3), axis=1)),
    "concat along the width": lambda n: n.bn(n.Concat(stream(n), stream(n), axis=3)),
    "split": lambda n: [n.bn(part, 2) for part in n.Split(stream(n), axis=1, outputs=2)],
    "slice": lambda n: n.bn(n.Slice(stream(n), [3], [0], [1], [-2]), 2),
    "max pool": lambda n: n.bn(n.MaxPool(stream(n), kernel_shape=[2, 2]), gamma=POSITIVE),
    "average pool": lambda n: n.bn(n.AveragePool(stream(n), kernel_shape=[3, 3], pads=[1] * 4)),
    "mean": lambda n: n.bn(n.ReduceMean(stream(n), axes=[2, 3], keepdims=0)),
    "resize by scales": lambda n: n.bn(
        n.Resize(stream(n), "", np.array([1, 1, 2.0, 2]), mode="cubic")
    ),
    "resize to run-time sizes": lambda n: n.bn(
        n.Resize(stream(n), "", "", n.Shape(n.input("n", 4, 9, 9)))
    ),
    "reflection": lambda n: n.conv(pad(n, n.bn(n.image()), "reflect"), pad=False),
    "channels last": lambda n: n.Mul(n.Transpose(stream(n), perm=[0, 2, 3, 1]), n.signed(4)),
    "channel shuffle": lambda n: n.bn(shuffle(n, stream(n))),
    "depth to space": lambda n: n.bn(n.DepthToSpace(n.conv(n.image(), 4, 16), blocksize=2)),
    "pixel shuffle": lambda n: n.bn(
        n.DepthToSpace(n.conv(n.image(), 4, 16), blocksize=2, mode="CRD")
    ),
    "space to depth": lambda n: n.pointwise(n.SpaceToDepth(n.bn(n.image()), blocksize=2), 16),
    "there and back": lambda n: n.bn(
        n.DepthToSpace(n.SpaceToDepth(stream(n), blocksize=2), blocksize=2)
    ),
    "negation": lambda n: n.bn(n.Neg(stream(n))),
    "scale across a sum": lambda n: n.Gemm(
        n.ReduceSum(n.Mul(n.image(), channels(n.signed(4))), [2, 3], keepdims=0), n.weight(4, 4)
    ),
    "dynamic reshape": tokens_through_a_flat_batch,
    "dynamic pixels": lambda n: n.bn(n.Reshape(n.conv(n.input("n", 4, "h", "w")), [0, 4, -1])),
    "regrouped from the back": lambda n: n.MatMul(
        n.Reshape(n.bn(n.input("n", 4, 3)), [-1, 12]), n.weight(12, 2)
    ),
    "squeeze": lambda n: n.bn(n.Squeeze(n.Dropout(n.Unsqueeze(n.Identity(stream(n)), [2])), [2])),
    "cast and gather": lambda n: n.bn(n.Gather(n.Cast(stream(n), to=1), np.array(2), axis=2)),
    "gate": lambda n: n.conv(n.Mul(n.Div(n.image(), np.array(6.0)), n.Sigmoid(n.image()))),
    "other reader compensates": lambda n: [n.bn(y := stream(n)), n.pointwise(y)],
    "two readers ahead": lambda n: [
        n.pointwise(y := n.bn(n.image())),
        n.conv(y, pad=False, group=2),
    ],
    "scale ahead, shift back": face_blocks,
    "across relu": lambda n: preactivated(n, [POSITIVE] * 4),
    "lstm": recurrent("LSTM", 4, True),
    "gru": recurrent("GRU", 3, False),
    "rnn": recurrent("RNN", 1, True),
    "space to batch": lambda n: n.bn(batch_to_space(n, n.conv(space_to_batch(n, n.image())))),
    "deformable": in_opset(19, lambda n: n.bn(deformable(n, n.image()))),
    "deformable, scale ahead": in_opset(
        19, lambda n: deformable(n, n.Mul(n.image(), channels(n.signed(4))), n.signed(4))
    ),
    "einsum as a convolution": einsum("nihw,oi->nohw", 4, 4, 4),
    "einsum as a gemm": einsum("...i, io", 4),
    "einsum that moves axes": einsum("nti,io->not", 4, 4),
    "einsum ahead": lambda n: n.Einsum(n.weight(3, 4), n.bn(n.image()), equation="oi,nihw->nhwo"),
    "gemm with a bias for each row": lambda n: n.bn(
        n.Gemm(n.bn(n.input(3, 4)), n.weight(4, 4), n.signed(3, 1), alpha=0.5, beta=-2.0)
    ),
    "gemm with a whole matrix for a bias": lambda n: n.bn(
        n.Gemm(n.input(4, 4), n.weight(4, 4), n.signed(4, 4))
    ),
    "embedding": lambda n: n.bn(embedding(n)),
    "layer norm": lambda n: n.bn(n.LayerNormalization(n.input("n", 4), n.signed(4))),
    "written-out layer norm": lambda n: n.bn(written_out_layer_norm(n, n.input("n", 4))),
    "instance norm": lambda n: n.bn(n.InstanceNormalization(n.image(), n.signed(4), n.signed(4))),
    "group norm": in_opset(21, group_norm),
    "rms norm": in_opset(
        23, lambda n: n.Mul(n.RMSNormalization(n.input("n", 4), n.signed(4)), n.signed(4))
    ),
}


def einsum_with_an_ellipsis(n):
    return n.Einsum(n.weight(3, 4), n.bn(n.image()), equation="oi,ni...->n...o")
