"""Installing the package, and what importing it does."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from integration.processes import ROOT, run

TRAIN = """
import jax, jax.numpy as jnp, mooncake_jax as mj
x = jax.random.normal(jax.random.key(0), (32, 3))
y = jnp.tanh(x @ jnp.array([0.5, -0.3, 0.2]))
gradient = mj.prepare_gradient_cache(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2), w := jnp.zeros(3))
for _ in range(200):
    loss, slope = gradient(w)
    w -= 0.5 * slope
print(mj.__file__, loss)
"""


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", *map(str, args), "--no-deps", "--quiet"], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "mooncake_jax", folder / "mooncake_jax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Add the sources"]):
        subprocess.run(["git", *identity, *command], cwd=folder, check=True)
    return folder


def assert_installs_and_trains(requirement, folder):
    pip("install", requirement, "--target", folder / "site")
    file, loss = run("-c", TRAIN, folder=folder, path=folder / "site").split()
    assert file.startswith(str(folder / "site"))
    assert float(loss) < 1e-6


def test_a_wheel(repository, tmp_path):
    pip("wheel", repository, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("mooncake_jax-*-py3-none-any.whl")
    sources = {path.relative_to(repository).as_posix() for path in repository.rglob("*.py")}
    assert {*sources, "mooncake_jax/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    assert_installs_and_trains(wheel, tmp_path)


def test_a_git_url(repository, tmp_path):
    assert_installs_and_trains(f"git+{repository.as_uri()}", tmp_path)


def error_of(setup, module, folder):
    return run(
        "-c", f"{setup}\ntry:\n    import {module}\nexcept ImportError as error:\n    print(error)", folder=folder
    )


def test_an_old_jax_is_refused_at_import(tmp_path):
    (tmp_path / "jax.py").write_text("__version__, __version_info__ = '0.4.30', (0, 4, 30)")
    assert "needs jax 0.10.2 or later, but found 0.4.30" in error_of("", "mooncake_jax", tmp_path)


@pytest.mark.parametrize("extra", ["flax", "equinox", "keras"])
def test_a_missing_extra_is_named(extra, tmp_path):
    hidden = f"import sys; sys.modules[{extra!r}] = None"
    assert f"pip install 'mooncake-jax[{extra}]'" in error_of(hidden, f"mooncake_jax.ext.{extra}", tmp_path)


IMPORT = """
import sys, jax, jax.scipy.special, jax.scipy.linalg
modules = [jax, jax.numpy, jax.lax, jax.nn, jax.scipy.special, jax.scipy.linalg]
before, settings = [dict(vars(module)) for module in modules], dict(jax.config.values)
import mooncake_jax
print([name for module, names in zip(modules, before) for name in names if vars(module)[name] is not names[name]])
print([name for name in settings if jax.config.values[name] != settings[name]])
print(sorted(sys.modules.keys() & {"flax", "equinox", "keras", "haiku", "optax", "numpyro", "blackjax", "torch"}))
"""


def test_importing_patches_nothing_and_imports_no_library(tmp_path):
    assert run("-c", IMPORT, folder=tmp_path).split() == ["[]"] * 3
