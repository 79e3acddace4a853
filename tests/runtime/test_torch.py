"""torch.export programs and the torch.compile backend, against eager PyTorch."""

import numpy as np
import pytest

import relaxkit

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


def mlp(torch):
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(48, 64), nn.GELU(), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 5)
    ).eval()


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours.tolist()), theirs.tolist(), rtol=1e-4, atol=1e-5)


def test_an_exported_program_keeps_its_dynamic_size_and_range(torch, tmp_path):
    net = mlp(torch)
    program = torch.export.export(
        net, (torch.randn(3, 48),), dynamic_shapes=({0: torch.export.Dim("n", max=9)},)
    )
    relaxkit.compile(program).save(tmp_path / "mlp.rkx")
    model = relaxkit.load(tmp_path / "mlp.rkx")
    for rows in (1, 9):
        x = torch.randn(rows, 48, requires_grad=True)
        assert_close(model.run({"input": x})[0], net(x))
    with pytest.raises(relaxkit.RelaxkitError, match="<= 9"):
        model.run({"input": torch.randn(10, 48)})


def test_an_exported_convolutional_net(torch):
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    x = torch.randn(2, 3, 10, 10)
    net(x * 3 + 1)  # Gives the running statistics values of their own.
    with pytest.raises(relaxkit.RelaxkitError, match="in place"):
        relaxkit.compile(torch.export.export(net, (x,)))
    assert_close(relaxkit.compile(torch.export.export(net.eval(), (x,))).run({"input": x})[0], net(x))


def test_an_exported_transformer_layer(torch):
    net = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    program = torch.export.export(net, (torch.randn(2, 5, 32),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    x = torch.randn(2, 7, 32)
    assert_close(relaxkit.compile(program).run({"src": x})[0], net(x))


def test_dropout_in_training_mode_is_refused(torch):
    with pytest.raises(relaxkit.RelaxkitError, match="random"):
        relaxkit.compile(torch.export.export(mlp(torch).train(), (torch.randn(3, 48),)))


def test_strided_and_bfloat16_tensors_as_inputs(torch):
    class Double(torch.nn.Module):
        def forward(self, x):
            return x + x

    for dtype in (torch.float32, torch.bfloat16):
        x = torch.arange(12, dtype=dtype).reshape(3, 4).T
        output = relaxkit.compile(torch.export.export(Double(), (x,))).run({"x": x})[0]
        assert_close(output.astype("float32"), x + x)


@pytest.mark.parametrize("freeze", [False, True])
def test_torch_compile_follows_sizes_and_weights(torch, monkeypatch, freeze):
    compiled, real = [], relaxkit.compile
    monkeypatch.setattr(relaxkit, "compile", lambda *a, **k: compiled.append(real(*a, **k)) or compiled[-1])
    net = mlp(torch)
    fast = torch.compile(net, backend="relaxkit", dynamic=True, options={"freeze": freeze})
    with torch.no_grad():
        for rows in (3, 7, 20):
            x = torch.randn(rows, 48)
            assert_close(fast(x), net(x))
        assert [len(model.inputs) for model in compiled] == [1 if freeze else 7]
        net[0].weight.mul_(-2)
        assert_close(fast(x), net(x))


def test_torch_compile_keeps_mutation_views_and_numbers(torch):
    def step(x, scale):
        x.add_(1)
        return x.view(-1), torch.tanh(x) * scale, x.shape[0] * 2

    fast = torch.compile(step, backend="relaxkit", dynamic=True)
    for rows, scale in ((2, 3), (5, 4)):
        ours, theirs = torch.zeros(rows, 3), torch.zeros(rows, 3)
        (view, value, number), expected = fast(ours, scale), step(theirs, scale)
        assert_close(ours, theirs)
        assert_close(value, expected[1])
        assert view.data_ptr() == ours.data_ptr() and number == expected[2]


def test_torch_compile_through_attention(torch):
    def attend(x):
        heads = x.view(2, -1, 2, 8).transpose(1, 2)
        merged = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return merged.reshape(-1, 16) + 1

    fast = torch.compile(attend, backend="relaxkit")
    for length in (5, 9):
        x = torch.randn(2, length, 16)
        assert_close(fast(x), attend(x))


def test_torch_compile_with_a_slice_of_a_position_table(torch):
    table = torch.randn(20, 4)
    fast = torch.compile(lambda x: x + table[: len(x)], backend="relaxkit")
    for length in (5, 9, 7):
        x = torch.randn(length, 4)
        assert_close(fast(x), x + table[:length])


def test_a_backward_pass_is_refused_not_skipped(torch):
    net, x = mlp(torch), torch.randn(3, 48)
    output = torch.compile(net, backend="relaxkit")(x)
    assert_close(output, net(x))
    with pytest.raises(relaxkit.RelaxkitError, match="no gradients"):
        output.sum().backward()
