import re
from pathlib import Path

import pytest
import yaml

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["worker", "agent"])
def test_a_container_runs_wakeq_under_an_init(name):
    deployment = yaml.safe_load((EXAMPLES / "kubernetes" / f"{name}.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["command"][:3] == ["tini", "--", "wakeq"]


def test_the_bicep_file_names_no_subscription_of_its_own_accord():
    source = (EXAMPLES / "azure" / "main.bicep").read_text()
    lines = re.findall(r"^(?:param|var) \w*[sS]ubscription.*", source, re.MULTILINE)
    assert len(lines) == 3 and not any(re.search(r"'\w", line) for line in lines)
