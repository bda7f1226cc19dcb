import re
from importlib import metadata
from pathlib import Path

import pytest

WORKFLOWS = Path(__file__).parents[1] / ".github/workflows"


@pytest.mark.parametrize("workflow", sorted(WORKFLOWS.glob("*.yml")), ids=lambda path: path.name)
def test_a_workflow_names_only_pythons_that_ray_is_built_for(workflow):
    """Ray has no source distribution, so the tests cannot be installed on any other."""
    versions = re.findall(r'python(?:-version)?: "(.*?)"', workflow.read_text())
    assert versions
    for version in versions:
        assert f"Programming Language :: Python :: {version}" in metadata.metadata("ray").get_all("Classifier")
