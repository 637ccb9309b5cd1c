"""The shape of the repository: who may import what, a script on its own, and the `uda` command."""

import ast
import shutil
import sys

import pytest
from conftest import ROOT, brief, command, own, result

import cli

SCRIPTS = ["wgan_asc", "gada", "dirtt"]
# Pillow comes with torchvision, and filelock with torch.
PACKAGES = {"torch", "torchvision", "numpy", "scipy", "soundfile", "tqdm", "PIL", "filelock"}
ALLOWED = {name: {"data", "models"} for name in (*SCRIPTS, "predict")}
ALLOWED |= {"models": set(), "data": set(), "cli": set(), "report": {"data"}, "plot": {"data", "matplotlib", "sklearn"}}


def nodes(name):
    return list(ast.walk(ast.parse((ROOT / f"{name}.py").read_text("utf-8"))))


def imports(name):
    found = [alias.name for node in nodes(name) if isinstance(node, ast.Import) for alias in node.names]
    found += [node.module for node in nodes(name) if isinstance(node, ast.ImportFrom)]
    return {module.split(".")[0] for module in found}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("*.py")))
def test_the_scripts_share_only_models_and_data(name):
    assert imports(name) - sys.stdlib_module_names - PACKAGES <= ALLOWED[name]


def test_models_never_touches_the_disk_and_data_never_builds_a_network():
    def names(module):
        return {getattr(node, "attr", getattr(node, "id", None)) for node in nodes(module)}

    assert not imports("models") & {"os", "pathlib", "shutil", "io"}
    assert not names("models") & {"open", "load", "save"}
    assert not names("data") & {"nn", "Module"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_script_with_models_and_data_trains_in_an_empty_folder(script, folders, trained, work):
    for name in (script, "models", "data"):
        shutil.copy(ROOT / f"{name}.py", work)
    inputs = ["--init", trained("gada"), "--data_dir", "datasets"] if script == "dirtt" else own(folders[script])
    done = command("-E", f"{script}.py", *brief(script, *inputs))
    assert done.returncode == 0, done.stderr
    (run,) = work.glob("runs/*/*/seed0")
    assert (result(run)["script"], result(run)["steps"]) == (f"{script}.py", 2)


@pytest.mark.parametrize("script", cli.SCRIPTS)
def test_uda_runs_the_named_script(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["uda", script, "--help"])
    monkeypatch.setattr(sys, "path", sys.path[:])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0
    assert ast.get_docstring(nodes(script)[0]).splitlines()[0] in capsys.readouterr().out


@pytest.mark.parametrize("words", [[], ["models"]])
def test_uda_lists_the_scripts_when_given_none_of_them(words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["uda", *words])
    with pytest.raises(SystemExit, match="usage: uda .*wgan_asc"):
        cli.main()
