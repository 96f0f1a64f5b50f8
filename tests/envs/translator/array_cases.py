"""Expressions whose value, type and errors must be the same in compiled code as in NumPy.

Each line is one case. It may start with statements, which are separated by semicolons. Every case gets its own copy of
the `variables`.
"""

from collections import deque

import numpy as np


def variables(seed):
    rng = np.random.default_rng(seed)
    return {
        "v": rng.normal(size=5),
        "f": rng.normal(size=5).astype(np.float32),
        "n": rng.integers(0, 4, size=5),
        "u": rng.integers(0, 256, size=5).astype(np.uint8),
        "b": rng.permutation([True, True, False, False, True]),
        "m": rng.normal(size=(3, 5)),
        "g": rng.integers(-2, 3, size=(3, 4)).astype(np.int32),
        "t": rng.integers(0, 9, size=(2, 3, 4)),
        "long": rng.normal(size=int(rng.integers(130, 700))).astype(np.float32),
        "gaps": rng.permutation([1.5, np.nan, -np.inf, 0.25, np.inf]),
        "x": float(rng.normal()),
        "i": int(rng.integers(0, 3)),
        "k": int(rng.integers(-7, 8)),
        "floats": rng.normal(size=4).tolist(),
        "ints": rng.integers(0, 3, size=4).tolist(),
        "mixed": [1, 2.5, 3],
        "pairs": [(int(a), int(b)) for a, b in rng.integers(0, 3, size=(3, 2))],
        "rows": [rng.normal(size=2).astype(np.float32) for _ in range(3)],
        "queue": deque(rng.normal(size=3).tolist(), maxlen=3),
    }


CASES = {
    "creation": """
        np.array((x, i, f[0], True), dtype=np.float32)
        np.array([x, i])
        np.array([f[0], x])
        np.array([f[0], u[0]])
        np.array([i > 0, True])
        np.array([[i, 1], [2, k]])
        np.array([x, 2.7], dtype=int)
        np.array([k * 100], dtype=np.uint8)
        np.array([gaps[i], 1.0], dtype=np.int64)
        np.array(floats)
        np.array(ints[:i])
        np.array(mixed)
        np.array(pairs)
        np.array(pairs[:i], dtype=np.float32)
        np.array(rows)
        np.array(queue)
        np.array(range(k))
        np.array([v, n])
        np.array([v, v[:k]])
        np.array([x, v])
        np.array([v, x])
        np.array(x)
        np.array(v, ndmin=2)
        np.array(m.T, np.float32)
        a = np.asarray(v); a[0] = 9; v
        a = np.asarray(v, np.float32); a[0] = 9; v
        a = np.array(v); a[0] = 9; v
        np.array(v, np.float32, copy=False)
        np.float32(floats)
        np.int64(v)
        np.zeros(k)
        np.zeros((i, 2), dtype=bool)
        np.zeros([2, n[0]], "int8")
        np.zeros(x)
        np.ones((2, i))
        np.empty(i, np.int32).shape
        np.full((2, 5), f)
        np.full(3, k)
        np.full(3, x, dtype=np.int32)
        np.zeros_like(g)
        np.ones_like(ints, dtype=float)
        np.full_like(n, x)
        np.arange(k)
        np.arange(i, k, 2)
        np.arange(k, -3, -2, dtype=np.float32)
        np.arange(x, 3, 0.3)
        np.arange(g[0, 0])
        np.linspace(x, k, 7)
        np.linspace(0, f[0], i, endpoint=False)
        np.linspace(k, 9, 4, dtype=int)
        np.eye(3)[i]
        np.eye(3, 4, k, dtype=np.int8)
        np.identity(i)
        np.meshgrid(n, v[:3])
        np.indices((2, i))
        np.fromiter((2 * a for a in ints), float)
        np.ascontiguousarray(m.T)
        v.astype(np.int32)
        gaps.astype(int), gaps.astype(np.int32), gaps.astype(np.uint8), (v * 1e10).astype(np.int32)
        (v * 300).astype(np.uint8), (abs(v) * 4e18).astype(np.uint64)
        np.array([abs(v[0]) * 300], np.uint8)
        np.array([v[0] * 300], np.int8)
        np.copy(m.T)
        np.array([[i] * k for _ in range(i)])
        np.zeros(ints[:2]), np.ones(n[:3])
        np.logspace(0, i, 3), np.fromfunction(lambda p, q: p - q, (2, i), dtype=int)
    """,
    "operators": """
        f * x + i
        x - f
        f * v[0]
        f[0] / n
        u + 200
        u + k * 100
        u * 0.5
        u - n
        -u
        n // 2, n % 3, n / 2, n ** 2, 2 ** n
        v // 0.3, v % 0.3, abs(v) ** 0.5, f ** 2
        n ** k
        gaps ** 0.5, b ** 2, n // (n - 1), n % 0, v // 0
        b + b, b * 2, ~b, b & (v > 0), b | (n == 1), b ^ b
        b - b
        n << i, u >> 1
        v < x, x <= v, n > 1, n >= v, n != 2
        u > -1, u == 300
        v == None, v != None
        v + None
        m + v
        m[:, :1] * v
        m + v[:k]
        t - g
        n[:4] + ints, floats - v[:4], v[:2] * (x, i)
        v[0] + floats
        [i] * n[0]
        divmod(n, 3)
        a = v; a += n; v
        f *= v; f
        n += x; n
        n /= 2; n
        u += 200; u
        m -= v; m
        v += m; v
        v[1:] += v[:-1]; v
        m -= m[0]; m
        b &= v > 0; b
        np.sqrt(n), np.exp(f), np.tanh(floats), np.abs(g), np.sign(v), np.floor(v), np.isnan(gaps)
        np.maximum(f, 0), np.minimum(gaps, v), np.arctan2(v, 1), np.logical_and(n, v), np.logical_not(n)
        np.add(v, 1, out=v); v
        np.divide(v, n, out=np.zeros(5), where=n != 0)
        np.multiply(v, 2, n)
        np.add(n, 1, dtype=np.float32)
        np.array(x) + 1
        np.maximum.accumulate(v), np.add.reduce(g), np.logical_or.reduce([b, v > 0]), np.subtract.outer(n, v)
        np.add.at(v, n, 1.5); v
        bool(v[:i])
        float(np.array(x)), int(np.array(x))
        float(v[:1])
        k in n, (0, 1) in np.array(pairs), len(m)
        np.hypot(*v[:2])
    """,
    "indexing": """
        v[k:], v[:k], v[::-1], v[k::-2], v[i:k:2], v[:k:-1]
        v[:: i - 1]
        m[k]
        m[i], m[:, i], m[i, 1:], m[..., i], m[None, :, None, i]
        m[:, k]
        m[i, i, i]
        v[x]
        v[v]
        t[1, ..., ::2], t[..., 0, 0, 0]
        m[(i, 2)], m[pairs[0]], m[i][2]
        m[tuple(n[:2] % 3)]
        m[tuple(ints[:2])] = 7; m
        v[b], m[m > 0], m[:, b], t[:, g > 0]
        v[b[:k]]
        v[n], v[ints], v[ints[:i]], v[[0, -1]], v[g]
        v[n + k]
        m[n % 3, n], m[i, n], m[:, n], m[n[:2, None] % 3, n]
        m[n[:i] % 3, n]
        t[0, :, ints], t[:, ints, 0], t[[0, 1], :, [1, 2]], t[:, [0, 1], [1, 2]], t[:, [0], None, [1]]
        m[np.where(m > 0)]
        v[np.array(i)]
        a = m[1:, ::2]; a[0, 0] = 9; m
        a = v[n]; a[0] = 9; v
        v[k:] = 1; v
        n[:] = x; n
        u[:] = k * 100; u
        n[:] = v; n
        m[i] = v; m
        m[:, i] = (1, x, 3); m
        m[1:] = v[:k]; m
        v[:] = m[:1]; v
        v[1:] = v[:-1]; v
        v[:] = v[::-1]; v
        g[:, :3] = g[:, :3].T; g
        v[0] = v[1:2]; v
        v[0] = np.array(x); v
        v[b] = 0; v
        v[b] = floats[:3]; v
        v[b] = floats[:2]; v
        m[m < 0] *= 2; m
        v[n] = v; v
        v[n] += 1; v
        t[0, :, [0, 1]] = [1, 2, 3]; t
        m[[0, 1]] = m[[1, 0]]; m
        m.fill(k); m
        np.copyto(f, v); f
        np.copyto(n, v); n
        np.copyto(u, 3, where=b); u
        np.take(m, n), np.take(m, ints, axis=1), v.take(i)
        np.put(m, [0, 7], x); m
        np.fill_diagonal(g, 9); g
        m.flat[7] = x; m.flat[i], list(m.T.flat)
        [a for a in g], [a for a in v]
        p, q, r = g; q
        v[0][()], v[0][None]
        v[0][0]
        m[tuple(ints)]
        m[tuple(zip(*pairs))], list(zip(*rows[:i])), list(zip(*np.where(g > 0)))
    """,
    "shapes": """
        m.reshape(-1), m.reshape(5, 3), m.reshape((1, -1, 1)), np.reshape(ints, (2, 2)), m.T.reshape(3, 5)
        t.reshape(k, -1)
        a = t[:, :, ::2].reshape(6, 2); a[0, 0] = 99; t
        a = t[:, :, :2].reshape(6, 2); a[5, 1] = 99; t
        a = t[:, :, :2].reshape(4, 3); a[0, 0] = 99; t
        a = m.ravel(); a[0] = 9; m
        a = m.T.ravel(); a[0] = 9; a, m
        a = m.flatten(); a[0] = 9; m
        t.T, t.transpose(1, 0, 2), np.transpose(t, (2, 0, 1)), t.swapaxes(0, -1), np.moveaxis(t, -1, 0)
        np.expand_dims(v, 0), np.expand_dims(m, (0, -1)), m[:1].squeeze(0), np.squeeze(m[:i, :1])
        np.squeeze(m, 0)
        m.reshape([-1, 3]), m.flatten("F"), g.reshape(2, 6, order="F"), np.broadcast_arrays(x, v)
        np.atleast_1d(x), np.atleast_2d(v), np.atleast_3d(v), np.broadcast_to(v, (2, 5))
        np.flip(m), np.flip(t, 1), np.flipud(g), np.fliplr(g), np.rot90(g, k)
        np.diag(g), np.diag(n, i - 1), g.diagonal(k), np.trace(g), np.triu(g, i), np.tril(g)
        np.lib.stride_tricks.sliding_window_view(g, (2, 2))
        np.shape(pairs), np.size(x), np.ndim(floats), np.isscalar(v[0]), np.isscalar(v), g.nbytes
        g.tolist(), f.tolist(), b.tolist(), v[:1].item(), g.item(5), g.item(1, 2)
        v[:i].item()
        f[0].item(), v[0].astype(np.int32), n[0].shape, v[0].flatten(), b[0].any(), v[0].clip(0, 1), v[0].round(1)
        round(v[0], 2), round(f[0]), v[0].is_integer()
    """,
    "joining": """
        np.concatenate([f, [x], n, (1, 2)])
        np.concatenate((f, u)), np.concatenate(rows), np.concatenate(m), np.concatenate([m, m[:, :i]], axis=-1)
        np.concatenate([v, ints], dtype=np.float32), np.concatenate((m, x), axis=None)
        np.concatenate([v, v], dtype=int)
        np.concatenate([v, m])
        np.concatenate([m, g])
        np.concatenate([v, x])
        np.concatenate(rows[:i])
        np.stack([v, n]), np.stack(rows, axis=1), np.stack((g, g), -1)
        np.stack([v, v[:k]])
        np.hstack([x, f, ints]), np.hstack((m, g)), np.vstack([m, v]), np.dstack([g, g]), np.column_stack((v, n))
        np.append(f, x), np.append(ints, i), np.append(m, [v], axis=0)
        np.array_split(v, 3), np.split(m, [1, k], axis=1)
        np.split(v, i + 1)
        np.hsplit(v, [i]), np.vsplit(m, 3), np.resize(v, (2, 4)), np.block([[m, m], [m, m]])
        np.delete(v, k)
        np.delete(m, [0, i], axis=1), np.delete(v, b), np.delete(g, i, 0)
        np.insert(n, k, x)
        np.insert(v, 0, floats), np.insert(m, i, v, axis=0), np.insert(g, 1, [7, 8, 9], axis=1)
        np.tile(n, i), np.tile(g, (2, 1, 2)), np.tile(x, 3)
        np.repeat(v, n), np.repeat(g, 2, axis=1), np.repeat(x, i)
        np.roll(v, k), np.roll(g, k), np.roll(g, k, axis=0), np.roll(g, (1, k), (0, 1)), np.roll(v[:0], 1)
        np.pad(v, (i, 2)), np.pad(g, 1, constant_values=-1), np.pad(g, ((0, 1), (2, i)), constant_values=(7, 8))
        np.pad(v, k, "edge")
        np.pad(v, (7, i), "wrap"), np.pad(g, 5, mode="reflect"), np.pad(v, 7, "symmetric")
        np.diff(v), np.diff(g, i, axis=0), np.diff(b), np.diff(floats, prepend=0), np.diff(u, append=u[:1])
    """,
    "reductions": """
        v.sum(), f.sum(), u.sum(), b.sum(), g.sum(), v[:0].sum()
        long.sum(), long[:100].mean(), long.std(), long[:120].reshape(40, 3).sum(0)
        m.sum(0), m.sum(axis=-1, keepdims=True), t.sum((0, 2)), t.sum(keepdims=True), g.sum(dtype=np.float32)
        v.sum(1)
        np.sum(x, axis=-1), np.nanargmax(gaps), np.nanargmin(gaps)
        np.sum(floats), np.sum(ints[:i]), np.sum(mixed), np.sum(x), np.sum([a > 0 for a in floats])
        np.sum(rows, axis=0)
        np.mean(floats), np.mean(queue), np.mean(ints[:i]), f.mean(), g.mean(1), b.mean()
        f.var(), np.std(floats), m.std(axis=0), np.var(g, 1, ddof=1, keepdims=True), np.std(v[:1], ddof=1)
        v.max(), np.min(ints), gaps.max(), g.min(0), np.amax(t, (0, 1)), b.max(), np.ptp(u), v[:i].max(initial=0)
        v[:i].min()
        m[:0, :0].max(0)
        n.argmax(), np.argmin(floats), gaps.argmax(), g.argmin(axis=1), m.T.argmax(), b.argmin()
        v[:i].argmax()
        b.any(), b.all(), np.all(g, 0), np.any(ints), np.all(x > 0), (t > 0).all(axis=(1, 2))
        n.prod(), np.prod(floats), np.prod(g.shape), np.count_nonzero(g), np.count_nonzero(g, axis=0)
        f.cumsum(), np.cumsum(g, 1), np.cumsum(b), np.cumprod(floats), g.cumsum()
        np.nanmax(gaps), np.nanmin(gaps), np.nansum(gaps[:2]), np.nanmean(gaps[:2]), np.nanstd(f), np.nanvar(m, 0)
        np.average(f), np.average(f, weights=n + 1), np.average(m, 1, v), np.average(ints, weights=[1, 2, 3, 4])
        np.average(v, weights=n * 0)
        np.apply_along_axis(np.sum, 0, g), np.apply_along_axis(lambda a: a[:2], 1, t)
    """,
    "elementwise": """
        np.clip(x, -0.5, 0.5), np.clip(k, 0, 3), np.clip(k, 0, 2.5), np.clip(f[0], 0, 1), np.clip(x, f[0], f[1])
        np.clip(f, -0.5, 0.5), np.clip(m, -1, v), np.clip(gaps, 0, None), f.clip(max=x), np.clip(ints, 1, [1, 2, 3, 4])
        np.clip(u, -5, 300), np.clip(u, k, 100), np.clip(gaps, 0, 1), np.clip(x, v, 2)
        np.clip(v, 0, 1, out=v); v
        np.where(b, f, 0), np.where(v > 0, 1, 0.5), np.where(n, m, x), np.where(x > 0, 1, 2), np.where(g)
        np.select([v > 1, v > 0], [f, 2], -1)
        np.where(b, u, k * 100)
        np.round(v), np.round(f, 2), np.round(x, 1), np.round(k), np.round(u, -1), np.around(v * 99, -1), np.fix(v)
        np.nan_to_num(gaps), np.nan_to_num(gaps[i], nan=1, posinf=2, neginf=3), np.nan_to_num(n), np.nan_to_num(x)
        np.isposinf(gaps), np.isneginf(gaps)
        np.nan_to_num(gaps, False); gaps
        np.isclose(x, x + 1e-9), np.isclose(f, f.astype(float)), np.isclose(gaps, gaps), np.isclose(n, 1, atol=1)
        np.allclose(v, v + 1e-3), np.allclose(gaps, gaps, equal_nan=True)
        np.array_equal(n, n + i), np.array_equal(pairs[0], [0, 1]), np.array_equal(v, m), np.array_equal(v, None)
        np.interp(x, [-1, 0, 1], [3, 5, 4]), np.interp(gaps, (0, 1), (i, k)), np.interp(n, [1, 2], v[:2], -1, 9)
    """,
    "searching": """
        np.nonzero(g), b.nonzero(), np.argwhere(t > 6), np.argwhere(b), np.flatnonzero(g)
        np.searchsorted(np.sort(n), i), np.searchsorted([0, 1, 1, 2], n, side="right"), np.sort(gaps).searchsorted(gaps)
        np.digitize(x, [-1, 0, 1]), np.digitize(n, [3, 2, 0]), np.digitize(n, [0, 2], right=True)
        np.digitize(x, v)
        np.isin(g, ints), np.isin(i, n), np.isin(n, (1, 2), invert=True)
        np.bincount(n), np.bincount(ints[:i], minlength=4), np.bincount(n, v)
        np.bincount(n - 1)
        np.unravel_index(m.argmax(), m.shape), np.unravel_index(n, (2, 2))
        np.unravel_index(k, (2, 3))
        np.ravel_multi_index(pairs[0], (3, 4)), np.ravel_multi_index((n, i), (4, 3))
        np.ravel_multi_index((k, i), (4, 3))
        list(np.ndindex(2, i)), list(np.ndindex(g.shape)), list(np.ndenumerate(g))
        np.sort(long), np.sort(gaps), np.sort(g, axis=0), np.sort(g, None), np.sort(floats)
        m[:, i].sort(); m
        np.argsort(n), np.argsort(long.round()), g.argsort(0), np.lexsort((v, n)), np.nanmedian(gaps)
        np.argsort(v), m.argsort(), np.argsort(n, kind="stable"), np.argsort(g, 0, stable=True)
        np.unique(g), np.unique(gaps), np.unique(ints, return_counts=True), np.unique(g, True, True)
        np.union1d(n, g), np.setdiff1d(g, ints), np.intersect1d(g, n)
        np.median(f), np.median(ints), np.median(gaps), np.median(m, axis=0), np.median(floats[:i])
        np.percentile(f, 30), np.percentile(n, [25, 75]), np.quantile(m, 0.9, axis=1), np.percentile(floats, 100)
        np.percentile(f, [10, 50]), np.quantile(n, 1), np.quantile(f, v[0] % 1), np.percentile(gaps, 50)
        np.percentile(v, k)
    """,
    "algebra": """
        v @ f, np.dot(f, f), n.dot(n), m @ v, v @ m.T, g.T @ m, np.dot(floats, ints), np.dot(x, f), b @ b
        t @ g.T, np.matmul(g.T, t), ints @ g.T
        m @ g
        np.dot(v, v[:k])
        np.outer(n, f), np.inner(m, m), np.vdot(g, g), np.cross(v[:3], n[:3]), np.cross(m[:, :3], f[:3])
        np.cross(v[:2], f[:2])
        np.correlate(v, v[:2]), np.correlate(v[:4], v, "same"), np.kron(g, m)
        np.linalg.norm(f), np.linalg.norm(n), np.linalg.norm(m), np.linalg.norm([x, i]), np.linalg.norm(m, axis=1)
        np.linalg.norm(n, 1), np.linalg.norm(v, ord=np.inf), np.linalg.norm(f, 3), np.linalg.norm(m, 2, 0, True)
        np.convolve(v, floats), np.convolve(n, [1, 1], "same"), np.convolve(f[:2], v, mode="valid")
        np.polyval([1, x, 2], f), np.polyval(ints, x)
    """,
    "statistics": """
        np.cov(v), np.cov(m, rowvar=False, bias=True), np.corrcoef(m[0], v)
        np.polyfit(np.arange(5), v, i)
        np.gradient(v, 0.5), np.trapezoid(v), np.trapezoid(m, v), np.ediff1d(m)
        np.histogram(v), np.histogram(n, 3, (0, 3)), np.histogram(v, [-1, 0, 1])
        np.linalg.det(m[:, :3]), np.linalg.inv(m[:, 1:4]), np.linalg.solve(m[:, :3], v[:3])
        np.linalg.inv(np.ones((2, i)))
    """,
    "positions": """
        m[np.ix_([0, i], b)], np.mgrid[:i, 1:3], np.ogrid[:2, :k], m[np.s_[1:, i]]
        np.r_[x, f, 1], np.r_[0:i, n], np.c_[v, n]
        np.take_along_axis(v, n, 0), np.take(v, n + k, mode="wrap"), v.take(k, mode="clip")
        np.put_along_axis(m, n[None] % 3, 9, 0); m
        np.putmask(v, b, floats); v
        np.compress(b, m, axis=1), np.extract(b, v), np.choose(n % 2, [0.5, f]), np.unpackbits(u)
        np.triu_indices(3, 1), np.tril_indices(i), np.diag_indices(2)
    """,
}
