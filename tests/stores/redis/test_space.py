"""What an operator is told of a server that is full, or nearly so."""

from contextlib import closing

from click.testing import CliRunner

from treadle import App
from treadle.cli import main

from .conftest import command


def test_a_server_warns_near_its_limit_and_fails_health_at_it_even_if_it_hides_info(start):
    server = start("--appendonly", "no")

    def health():
        return CliRunner().invoke(main, ["health", "--store", server.url])

    with closing(App(server.url)) as app:
        app.migrate()
        command(server, "SETRANGE", "other", 20 << 20, "x")
        assert (app.warnings(), health().exit_code) == ([], 0)
        used = command(server, "INFO")["used_memory"]

        command(server, "CONFIG", "SET", "maxmemory", round(used / 0.94))
        [warning] = app.warnings()
        assert "% of its maxmemory" in warning
        assert health().exit_code == 0

        command(server, "CONFIG", "SET", "maxmemory", used // 2)
        for rule in "+info", "-info":
            command(server, "ACL", "SETUSER", "default", rule)
            [warning] = app.warnings()
            assert "has reached its maxmemory" in warning
            assert ((result := health()).exit_code, "the store is full" in result.output) == (1, True)

        command(server, "CONFIG", "SET", "maxmemory", 0)
        assert (app.warnings(), health().exit_code) == ([], 0)
