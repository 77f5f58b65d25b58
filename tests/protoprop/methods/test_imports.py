import sys

from protoprop.methods.plugins.modules import import_requirements


def test_the_imports_of_loose_modules_are_followed_without_running_them(tmp_path, monkeypatch):
    (package := tmp_path / "lab_nets").mkdir()
    (package / "__init__.py").write_text("from . import heads\nimport json, protoprop")
    (package / "heads.py").write_text("import lab_utils, sklearn.svm")
    (tmp_path / "lab_utils.py").write_text("import lab_nets\ndef f():\n    import not_anywhere")
    (tmp_path / "unused.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = import_requirements(["lab_nets"])
    assert found == ({"sklearn": ["scikit-learn"]}, [package, tmp_path / "lab_utils.py"])
    assert "lab_nets" not in sys.modules
