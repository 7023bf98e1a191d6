"""The blocks of random networks. Each takes the generator and a feature map, and gives the next, or None to pass."""

import math

import numpy as np

from armlet import ops

ACTIVATIONS = (
    *(("relu", ()), ("clip", (0, 6))) * 3,
    *(("clip", (-1, 1)), ("clip", (0.25, 2)), ("leaky_relu", (0.125,)), ("hard_sigmoid", (0.25, 0.5))),
    *((name, ()) for name in ("sigmoid", "tanh", "hard_swish", "gelu", "abs", "neg")),
)


def _activated(g, x):
    function, parameters = g.pick(ACTIVATIONS)
    return g.elementwise(function, x, parameters=parameters)


def _convolved(g, x, filters, window, groups=1, **geometry):
    last = g.to_channels_last(x)
    operands = g.parameters(x, (filters, *window, g.channels(x) // groups), 0)
    op = ops.Conv(groups=groups, **{"padding": "same", **geometry})
    if g.is_integer:
        y = g.from_channels_last(g.apply(op, last, *operands))
    else:
        y = g.from_channels_last(g.net.layer(op, last, *operands))
        y = g.rounded(g.pick((g.net.relu, lambda y: g.net.clip(y, 0, 6), lambda y: y, lambda y: y))(y))
    return _activated(g, y) if g.chance(0.3) else y


def _window(g):
    if g.chance(0.7):
        return (g.pick((3, 3, 3, 5 if g.spatial < 3 else 2)),) * g.spatial
    return tuple(g.between(1, 4) for _ in g.spatial_axes)


def _grouping(g, x):
    """Filters and groups: dense, depthwise or in between."""
    channels = g.channels(x)
    groups = g.pick((1, 1, channels, g.pick([n for n in range(1, channels + 1) if channels % n == 0])))
    return (g.channel_count() if groups == 1 else groups * g.pick((1, 1, 1, 2, 3))), groups


def _geometry(g, x, window):
    """Strides, dilations and padding that leave at least one window at any size."""
    strides = tuple(g.pick((1, 2, 2, 3)) for _ in window) if g.chance(0.4) else (g.between(1, 2),) * g.spatial
    dilations = (g.pick((1, 1, 1, 2)),) * g.spatial
    padding = []
    for axis, extent, dilation in zip(g.spatial_axes, window, dilations, strict=True):
        before = g.between(0, extent - 1)
        missing = (extent - 1) * dilation + 1 - max(x.shape[axis], 1) - before
        padding.append((before, max(missing, g.between(0, extent - 1))))
    return {"strides": strides, "dilations": dilations, "padding": g.pick((tuple(padding), tuple(padding), "same"))}


def _zero_padded(g, x):
    return g.net.pad(x, g.arranged((0, 0), [(g.between(0, 2), g.between(0, 2)) for _ in g.spatial_axes], (0, 0)))


def _broadcast_constant(g, x, **distribution):
    per_channel = g.arranged(1, (1,) * g.spatial, g.channels(x))
    anyhow = tuple(n if n > 0 and g.chance(0.5) else 1 for n in x.shape)
    shape = g.pick(((), (1,), per_channel, per_channel[g.channel_axis :], anyhow, anyhow[g.between(0, x.rank) :]))
    return g.constant(shape, **distribution)


def pointwise(g, x):
    return _convolved(g, x, g.channel_count(), (1,) * g.spatial)


def same_conv(g, x):
    filters, groups = _grouping(g, x)
    return _convolved(g, x, filters, _window(g), groups, dilations=(g.pick((1, 1, 1, 2)),) * g.spatial)


def inverted_residual(g, x):
    channels, ones = g.channels(x), (1,) * g.spatial
    wide = min(channels * g.between(1, 6), 72)
    y = _convolved(g, _convolved(g, x, wide, ones), wide, _window(g), wide)
    return g.elementwise("add", x, _convolved(g, y, channels, ones))


def dense(g, x):
    last, count = g.to_channels_last(x), g.channel_count()
    y = g.apply(ops.MatMul(), last, *g.parameters(x, (g.channels(x), count), 1))
    return g.from_channels_last(g.elementwise("add", g.constant((count,)), y) if g.chance(0.5) else y)


def elementwise_chain(g, x):
    for _ in range(g.between(1, 4)):
        function = g.pick(("add", "sub", "mul", "mul", "maximum", "minimum", "prelu", None, None))
        if function is None:
            x = _activated(g, x)
        else:
            operands = [x, _broadcast_constant(g, x, mean=0.8 * (function == "mul"))]
            x = g.elementwise(function, *operands[:: -1 if g.chance(0.3) else 1])
    return x


def skip_connection(g, x):
    peers = [y for y in g.peers if g.channels(y) in (1, g.channels(x))]
    other = g.pick(peers) if peers else _activated(g, x)
    function = g.pick(("add", "add", "sub", "mul", "maximum"))
    return g.elementwise(function, x, g.elementwise("tanh", other) if function == "mul" else other)


def squeeze_excite(g, x):
    if g.format == "qdq" or g.chance(0.3):
        pooled = g.apply(ops.Reduce("max", g.spatial_axes, keep_dims=True), x)
    else:
        pooled = g.apply(ops.Pool("average", channels_first=g.channels_first), x)
    gate = _convolved(g, pointwise(g, pooled), g.channels(x), (1,) * g.spatial)
    return g.elementwise("mul", x, g.elementwise("sigmoid", gate))


def concat_channels(g, x):
    if g.channels(x) > 48:
        return None
    parts = [x, *(g.pick(g.peers) if g.peers and g.chance(0.6) else pointwise(g, x) for _ in range(g.between(1, 2)))]
    return g.rounded(g.net.concat([parts[i] for i in g.rng.permutation(len(parts))], g.channel_axis))


def select_channels(g, x):
    channels = g.channels(x)
    if g.chance(0.3):
        return g.net.gather(x, g.rng.integers(-channels, channels, g.channel_count()), g.channel_axis)
    if g.chance(0.3):
        return g.net.pad(x, g.arranged((0, 0), [(0, 0)] * g.spatial, (g.between(0, 3), g.between(0, 8))))
    start = g.between(0, channels - 1)
    return g.net.along(x, g.channel_axis, slice(start, g.between(start + 1, channels), g.pick((1, 1, 2))))


def shuffle_unit(g, x):
    if g.channels(x) % 2:
        return None
    half = g.channels(x) // 2
    kept, changed = g.net.split(x, [half, half], g.channel_axis)
    joined = g.net.concat([kept, _convolved(g, changed, half, (1,) * g.spatial)], g.channel_axis)
    return g.rounded(g.net.layer(ops.ChannelShuffle(2, g.channel_axis), joined))


def requantize(g, x):
    if not g.is_integer:
        return None
    plain = g.net.move_axis(g.net.move_axis(g.net.reinterpret(x, None), 0, -1), -1, 0)
    return g.net.convert(g.net.reinterpret(plain, x.quantization), g.activation_type())


def strided_conv(g, x):
    x = _zero_padded(g, x) if g.chance(0.4) else x
    (filters, groups), window = _grouping(g, x), g.pick((_window(g), _window(g), (1,) * g.spatial))
    return _convolved(g, x, filters, window, groups, **_geometry(g, x, window))


def batched_dilation(g, x):
    last, block = g.to_channels_last(x), g.between(2, 3)
    if -1 in last.shape or g.spatial == 3:
        return None
    extra = [-n % block for n in last.shape[1:-1]]
    y = g.net.layer(ops.SpaceToBatch((block,) * g.spatial, tuple((block, block + n) for n in extra)), last)
    y = g.apply(ops.Conv(), y, *g.parameters(y, (g.channel_count(), *[3] * g.spatial, g.channels(x)), 0))
    return g.from_channels_last(g.net.layer(ops.BatchToSpace((block,) * g.spatial, tuple((0, n) for n in extra)), y))


def _pooled(g, x, function):
    x = _zero_padded(g, x) if g.chance(0.3) else x
    window = tuple(g.between(1, 3) for _ in g.spatial_axes)
    options = {"ceil": g.chance(0.2), "count_padding": g.chance(0.5), "channels_first": g.channels_first}
    op = ops.Pool(function, window, **_geometry(g, x, window), **options)
    return g.net.layer(op, x) if g.chance(0.5) and g.format != "qdq" else g.apply(op, x)


def max_pool(g, x):
    return _pooled(g, x, "max")


def pad(g, x):
    pads = g.arranged((0, 0), [(g.between(0, 2), g.between(0, 2)) for _ in g.spatial_axes], (0, 0))
    if g.chance(0.6):
        return g.net.pad(x, pads, value=g.pick((0, 0.5, -1)))
    return g.net.pad(x, pads, g.pick(("reflect", "symmetric", "edge", "wrap")))


def crop(g, x):
    axis = g.pick(g.spatial_axes)
    choices = [slice(None, None, 2), slice(None, None, -1)]
    return g.net.along(x, axis, g.pick(choices + [slice(1, None), slice(1, -1)] * (x.shape[axis] > 2)))


def concat_spatial(g, x):
    return g.rounded(g.net.concat([x, _activated(g, x)], g.pick((0, *g.spatial_axes))))


def transpose(g, x):
    order = g.rng.permutation(x.rank).tolist()
    return g.net.transpose(x, order) if x.shape[order[g.channel_axis]] > 0 and -1 not in x.shape else None


def reshape(g, x):
    if -1 in x.shape:
        return None
    shape, (source, target) = list(x.shape), g.rng.choice(x.rank, 2, replace=False)
    factor = g.pick([n for n in range(1, shape[source] + 1) if shape[source] % n == 0])
    shape[source] //= factor
    shape[target] *= factor
    return g.net.reshape(x, shape)


def depth_and_space(g, x):
    options = {"block": (2,) * g.spatial, "order": g.pick(("DCR", "CRD")), "channels_first": g.channels_first}
    if g.channels(x) % 2**g.spatial == 0 and g.chance(0.7):
        return g.net.layer(ops.DepthToSpace(**options), x)
    even = all(x.shape[axis] % 2 == 0 for axis in g.spatial_axes)
    return g.net.layer(ops.SpaceToDepth(**options), x) if even else None


def upsample(g, x):
    if g.chance(0.3):
        return g.net.layer(ops.Tile(g.arranged(1, [g.between(1, 2) for _ in g.spatial_axes], 1)), x)
    return g.net.layer(ops.Resize(axes=g.spatial_axes, scales=(g.pick((2.0, 2.0, 1.5)),) * g.spatial), x)


def _reduced(g, x, function):
    axes = g.pick((g.spatial_axes, (g.channel_axis,), (g.between(0, x.rank - 1),)))
    if g.chance(0.5):
        return g.apply(ops.Reduce(function, axes, keep_dims=True), x)
    y = g.apply(ops.Reduce(function, axes), x)
    return y if g.format == "qdq" and function == "mean" else g.net.expand_dims(y, axes)


def extreme(g, x):
    return _reduced(g, x, g.pick(("max", "min")))


def mean(g, x):
    return _reduced(g, x, "mean")


def average_pool(g, x):
    return _pooled(g, x, g.pick(("average", "average", "l2")))


def softmax(g, x):
    return g.apply(ops.Softmax(g.pick((g.channel_axis, -1, g.between(0, x.rank - 1))), g.pick((1.0, 0.5))), x)


def interpolate(g, x):
    sizes = tuple(g.between(1, (30, 14, 6)[g.spatial - 1]) for _ in g.spatial_axes)
    op = ops.Resize(sizes, g.spatial_axes, "linear", g.pick(("half_pixel", "align_corners")))
    if g.is_float and g.chance(0.5):
        return pointwise(g, g.apply(op, x))
    return g.net.layer(op, x) if g.is_integer else g.apply(op, x)


def attention(g, x):
    if g.format == "qdq" or -1 in x.shape or x.info.size // g.channels(x) > 200:
        return None
    last = g.to_channels_last(x)
    heads = g.pick([n for n in (1, 2, 3, 4) if g.channels(x) % n == 0])
    split = (x.shape[0], -1, heads, g.channels(x) // heads)
    q, k, v = (g.net.reshape(_activated(g, last), split) for _ in range(3))
    scores = g.apply(ops.MatMul(), g.net.transpose(q, (0, 2, 1, 3)), g.net.transpose(k, (0, 2, 3, 1)))
    weights = g.apply(ops.Softmax(), g.elementwise("mul", scores, g.constant((), 1 / split[-1], 0)))
    mixed = g.apply(ops.MatMul(), weights, g.net.transpose(v, (0, 2, 1, 3)))
    return g.from_channels_last(g.net.reshape(g.net.transpose(mixed, (0, 2, 1, 3)), last.shape))


def batch_norm(g, x):
    x = g.pick((pointwise, same_conv, lambda g, x: x))(g, x)
    shape = g.arranged(1, (1,) * g.spatial, g.channels(x))[g.between(0, g.channel_axis) :]
    x = g.net.div(g.net.sub(x, g.constant(shape)), g.constant(shape, 1.5, 0.1))
    return g.net.add(g.net.mul(x, g.constant(shape, 1)), g.constant(shape))


def spelled_out_norm(g, x):
    net, axes = g.net, g.pick(((-1,), (g.channel_axis,), (-2, -1)))
    d = net.sub(x, net.reduce("mean", x, axes, True)) if g.chance(0.7) else x
    variance = net.add(net.reduce("mean", g.pick((net.elementwise("pow", d, 2), net.mul(d, d))), axes, True), 0.1)
    return (
        net.div(d, net.elementwise("sqrt", variance))
        if g.chance(0.5)
        else net.mul(net.elementwise("rsqrt", variance), d)
    )


def spelled_out_activation(g, x):
    net, form = g.net, g.between(0, 3)
    if form == 0:
        return net.mul(net.mul(x, net.add(net.elementwise("erf", net.div(x, math.sqrt(2))), 1)), 0.5)
    if form == 1:
        inner = net.mul(net.add(x, net.mul(net.elementwise("pow", x, 3), 0.044715)), math.sqrt(2 / np.pi))
        return net.mul(net.mul(0.5, x), net.add(1, net.tanh(inner)))
    gate = net.clip(net.add(x, g.pick((3, 3, 2))), 0, 6)
    return net.div(net.mul(x, gate), 6) if form == 2 else net.mul(x, net.mul(gate, 1 / 6))


SAME_SIZE_BLOCKS = (
    *(pointwise, same_conv, inverted_residual, elementwise_chain, skip_connection) * 2,
    *(dense, squeeze_excite, concat_channels, select_channels, shuffle_unit, requantize),
)
RESHAPING_BLOCKS = (
    *(strided_conv,) * 3,
    *(batched_dilation, max_pool, pad, crop, concat_spatial, transpose, reshape, depth_and_space, upsample, extreme),
)
# On floats these round, so in a QDQ network they may only come last, where fusing them may move a result by one step.
INEXACT_BLOCKS = (mean, average_pool, softmax, interpolate, attention)
FLOAT_BLOCKS = (batch_norm, batch_norm, spelled_out_norm, spelled_out_activation)
