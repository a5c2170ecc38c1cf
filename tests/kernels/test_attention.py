"""cuDNN's calls, with plain JAX standing in for the library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

import autoshard
from tests.harness import check_random_plans, eager_mesh, kernel_shapes, normal, struct


def reference(q, k, v, bias, q_lengths, k_lengths, *, scale, mask_type, **_):
    lengths = {"query_seq_lengths": q_lengths, "key_value_seq_lengths": k_lengths} if q_lengths.size else {}
    wide = [x.astype(jnp.float32) for x in (q, k, v)]
    options = {"scale": scale, "is_causal": "CAUSAL" in mask_type.name, "return_residual": True}
    out, statistics = jax.nn.dot_product_attention(*wide, bias if bias.size else None, **options, **lengths)
    return out.astype(q.dtype), statistics.swapaxes(1, 2)


def forward(*operands, is_training, **params):
    return reference(*operands[:6], **params)[: 1 + is_training]


def backward(*operands, variadic_args, **params):
    (out, statistics), pull = jax.vjp(lambda *xs: reference(*xs, *operands[4:6], **params), *operands[:4])
    is_own = jnp.allclose(statistics, operands[10], atol=1e-2) & jnp.allclose(out, operands[11], atol=1e-2)
    gradients = pull((operands[12], jnp.zeros_like(statistics)))[: 3 + variadic_args[1]]
    return [jnp.where(is_own, gradient, jnp.nan) for gradient in gradients]


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)


def halves(*shape, seed=0):
    return normal(*shape, seed=seed, scale=0.5).astype(np.float16)


@pytest.mark.parametrize(
    ("key_heads", "bias", "options"),
    [
        (4, None, {"is_causal": True}),
        (1, (1, 4, 8, 8), {}),
        (2, (4, 1, 8, 8), {"mask": np.tri(8, dtype=bool)}),
        (2, (4, 4, 8, 8), {"key_value_seq_lengths": np.array([3, 8, 5, 1], np.int32)}),
    ],
)
def test_any_split_gives_the_whole_calls_values_and_gradients(library, key_heads, bias, options, thorough):
    def loss(*operands):
        return jnp.sum(attend(*operands, **options).astype(jnp.float32) ** 2)

    args = halves(4, 8, 4, 8), halves(4, 8, key_heads, 8), halves(4, 8, key_heads, 8, seed=1), bias and halves(*bias)
    plans = check_random_plans(
        jax.value_and_grad(loss, (0, 1, 2, 3)), *args, seeds=range(20 if thorough else 2), rtol=1e-2, atol=1e-2
    )
    assert len({shape for plan in plans for shape in kernel_shapes(plan)}) > 1


def test_it_is_priced_by_its_products_and_split_by_batch_and_heads(library):
    fn = jax.grad(lambda *qkv: jnp.sum(attend(*qkv, is_causal=True) ** 2))
    mesh, q = eager_mesh(2, 4, memory_bandwidth=1e15, platform="cuda"), struct(2, 1024, 4, 64, dtype=jnp.bfloat16)
    plan = autoshard.parallelize(fn, mesh).plan(q, q, q)
    assert kernel_shapes(plan) == [(1, 1024, 1, 64)] * 2
    assert plan.step_time == pytest.approx(7 * 1024**2 * 64 / 1e8)


def test_dropout_stays_whole_so_that_it_draws_the_same_numbers(library):
    step = autoshard.parallelize(lambda q: cudnn.dot_product_attention(q, q, q, dropout_rate=0.1), eager_mesh(8))
    with pytest.warns(UserWarning, match="dropout"):
        assert kernel_shapes(step.plan(halves(8, 8, 4, 8))) == [(8, 8, 4, 8)]


def test_without_the_plugin_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(cudnn, "cuda_versions", None)
    with pytest.raises(autoshard.AutoshardError, match=r"autoshard\[cuda\]"):
        autoshard.parallelize(lambda q: attend(q, q, q), autoshard.DeviceMesh(64, hardware="h100")).plan(
            halves(8, 8, 4, 8)
        )
