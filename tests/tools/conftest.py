import json

import pytest
from click.testing import CliRunner

from armlet.tools.cli import main


@pytest.fixture
def armlet_command():
    """Runs the command, checks its exit code, and gives its output, parsed if it is JSON."""

    def invoke(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code > 1:
            assert not result.stdout or arguments[0] == "inspect"
        if "--json" in arguments and result.stdout:
            return json.loads(result.stdout, parse_constant=pytest.fail)
        return result.stdout or result.stderr

    return invoke
