"""A run's folder."""

import sys
from pathlib import Path

import pytest

from bbvi import InputError
from bbvi.training.folder import Folder


@pytest.mark.parametrize(("platform", "quoted"), [("linux", "'resume=a b'"), ("win32", '"resume=a b"')])
def test_the_hint_is_quoted_for_the_shell(platform, quoted, monkeypatch):
    folder = Folder("a b")
    monkeypatch.setattr(sys, "platform", platform)
    assert folder.resume_argument == quoted


def test_a_folder_elsewhere_is_shown_whole(tmp_path):
    assert Folder(tmp_path / "run", start=str(tmp_path)).shown == "run"
    assert Folder(tmp_path / "run", start=str(tmp_path / "other")).shown == str(tmp_path / "run")


def test_a_config_of_the_users_is_neither_replaced_nor_removed(tmp_path):
    Path(tmp_path, "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"config\.yaml"), Folder(tmp_path, "resolved").claimed():
        pass
    with Folder(tmp_path).claimed():
        pass
    assert Path(tmp_path, "config.yaml").read_text() == "mine"
