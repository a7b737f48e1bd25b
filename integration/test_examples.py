import re
import socket

import jax
import numpy as np
import pytest

import mooncake_jax as mj
from examples import finetune_gpt2, finetune_resnet
from integration.processes import ROOT, finish, run, start

EXAMPLES = ROOT / "examples"
TRAIN = (EXAMPLES / "train.py", "--batch=16")


def numbers(label, printed):
    line = re.search(rf"{label}(.*)", printed)[1]
    return [float(number) for number in re.findall(r"\d+\.?\d*", line)]


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    loss, accuracy = numbers("Held-out", run(*TRAIN, "--steps=40", folder=tmp_path_factory.mktemp("train")))
    assert accuracy > 50
    return loss


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="two processes would compete for one accelerator")
def test_two_processes_resume_a_run_on_two_devices_and_end_as_one_device_does(on_one_device, tmp_path):
    run(*TRAIN, "--steps=20", folder=tmp_path, devices=2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"
    for printed in finish(*(start(*TRAIN, "--steps=40", *cluster, f"--process={i}", folder=tmp_path) for i in (0, 1))):
        assert numbers("Resumed", printed) == [20, 2]
        assert numbers("Held-out", printed)[0] == pytest.approx(on_one_device, rel=1e-2)


def test_mixed_precision(on_one_device, tmp_path):
    loss, _ = numbers("Held-out", run(*TRAIN, "--steps=40", "--dtype=bfloat16", folder=tmp_path))
    assert loss == pytest.approx(on_one_device, rel=0.15)


def test_fitting_through_an_adaptive_solver(tmp_path):
    printed = run(EXAMPLES / "fit_ode.py", folder=tmp_path)
    assert numbers("Fitted", printed) == pytest.approx(numbers("True", printed), rel=0.05)


def test_the_rates_of_lynx_and_hare_are_the_published_ones(tmp_path):
    printed = run(EXAMPLES / "lynx_and_hare.py", folder=tmp_path)
    assert numbers("Rates by mooncake_jax", printed) == pytest.approx(numbers("Rates by jax", printed), rel=0.01)
    # The posterior means in B. Carpenter's case study for Stan, "Predator-Prey Population Dynamics" (2018).
    assert numbers("Rates by jax", printed) == pytest.approx([0.55, 0.028, 0.80, 0.024], rel=0.05)


def test_newton_on_a_grid(tmp_path):
    printed = run(EXAMPLES / "newton_pde.py", "--size=63", folder=tmp_path)
    assert numbers("Peak", printed) == pytest.approx([0.7971], abs=2e-4)  # of the equation itself
    assert "Step 6" not in printed and (tmp_path / "bratu.png").stat().st_size


def test_a_physics_informed_network(tmp_path):
    assert numbers("one:", run(EXAMPLES / "physics_informed.py", "--steps=1500", folder=tmp_path))[0] < 0.01


def test_a_gaussian_process_under_nuts(tmp_path):
    printed = run(EXAMPLES / "gaussian_process.py", "--points=40", "--samples=100", folder=tmp_path)
    for name in ("amplitude", "length", "noise"):
        mean, deviation, truth = numbers(name, printed)
        assert abs(mean - truth) < 3 * deviation < 2 * truth


def downloaded(model):
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, "model.safetensors")
    except errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached")


@pytest.fixture(scope="module")
def weights_file():
    return downloaded(finetune_resnet.MODEL)


def test_a_language_model_follows_the_losses_of_jax(tmp_path):
    downloaded(finetune_gpt2.MODEL)
    printed = run(EXAMPLES / "finetune_gpt2.py", "--steps=4", "--batch=1", "--length=64", folder=tmp_path)
    ours = numbers("Our losses", printed)
    assert ours == pytest.approx(numbers("JAX's losses", printed), abs=0.01)
    assert len(ours) == 4 and max(ours) < 7  # random weights would give 10.8


def test_fine_tuning(weights_file, tmp_path):
    printed = run(EXAMPLES / "finetune_resnet.py", "--steps=25", "--batch=8", "--size=32", folder=tmp_path)
    assert numbers("digits:", printed)[0] > 25


def torch_resnet(torch):
    """ResNet-18 from PyTorch's layers, with the names under which timm saves it."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
            shrink = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after))
            self.downsample = shrink if stride > 1 else nn.Identity()

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def test_the_pretrained_gradient_is_pytorchs(weights_file):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    images, labels = np.random.default_rng(0).standard_normal((2, 64, 64, 3), np.float32), np.array([3, 950])
    network = torch_resnet(torch).eval()
    network.load_state_dict(load_file(weights_file))
    logits = network.double()(torch.tensor(images).double().permute(0, 3, 1, 2))
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()

    gradient = jax.jit(mj.grad(finetune_resnet.loss))(*finetune_resnet.load(weights_file), images, labels)
    errors = {
        name: np.linalg.norm(gradient[name] - parameter.grad.numpy()) / parameter.grad.norm().item()
        for name, parameter in network.named_parameters()
    }
    assert errors.keys() == gradient.keys()
    assert max(errors.values()) < 1e-4, errors
