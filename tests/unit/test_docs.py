import re

import pytest

from docs.make_settings import page
from tests.system.harness import ROOT


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page() + "\n", "run docs/make_settings.py"


@pytest.mark.parametrize("file", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda file: file.name)
def test_every_link_leads_somewhere(file):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", file.read_text())
    assert [link for link in links if not (file.parent / link).exists()] == []
