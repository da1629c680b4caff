"""The OpenAPI schema's examples work, and no request that Schemathesis makes from it gets a 5xx."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import Server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance,ignored_auth"


def examples(schema, route):
    content = schema["paths"][route]["post"]["requestBody"]["content"]
    for kind, about in content.items():
        if example := about.get("example"):
            text = example if isinstance(example, str) else json.dumps(example)
            yield {"content": text, "headers": {"Content-Type": kind}}


def pytest_generate_tests(metafunc):
    # Postgres refuses more, so SQLite is left to --thorough.
    thorough = metafunc.config.getoption("thorough")
    metafunc.parametrize("database", ["sqlite", "postgres"] if thorough else ["postgres"])


@pytest.mark.slow
def test_the_examples_work_and_schemathesis_finds_no_fault(tmp_path, database, request):
    thorough = request.config.getoption("thorough")
    url = request.getfixturevalue("postgres").create() if database == "postgres" else None
    guarded = {"url": url, "env": os.environ | {"HALTODE_TOKEN": "sesame"}}
    bearer, made = {"Authorization": "Bearer sesame"}, {}
    with Server(tmp_path / "data", **guarded) as server:
        server.http.headers.update(bearer)
        schema = server.http.get("/openapi.json").json()
        for kind in ("job", "dataset", "sweep"):
            for body in examples(schema, f"/v1/{kind}s"):
                reply = server.http.post(f"/v1/{kind}s", **body).raise_for_status()
                made.setdefault(f"{kind}_id", reply.json()["id"])
        with server.socket(made["job_id"], additional_headers=bearer) as stream:
            assert json.loads(list(stream)[-1])["state"] == "succeeded"
        route = "/v1/jobs/{job_id}/predict"
        for body in examples(schema, route):
            assert len(server.http.post(route.format(**made), **body).json()["predictions"]) == 2

    def fuzz(server, settings, *flags):
        (tmp_path / "schemathesis.toml").write_text(settings)
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["-H", "Authorization: Bearer sesame", "-c", CHECKS, "--seed", "1", *flags]
        command += ["--max-examples", "100" if thorough else "8", "--no-color"]
        command += ["--suppress-health-check", "all", "--request-timeout", "60"]
        command += [] if thorough else ["--phases", "fuzzing"]
        direct = os.environ | {"no_proxy": "127.0.0.1"}
        result = subprocess.run(command, cwd=tmp_path, env=direct, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        print(re.search(r"\d+ generated.*", result.stdout)[0])

    # Without workers, so that no made-up config trains or downloads.
    with Server(tmp_path / "data", "--workers", "0", **guarded) as server:
        # With real ids, or most routes would only ever say 404.
        known = "".join(f'"path.{name}" = "{value}"\n' for name, value in made.items())
        fuzz(server, f"[parameters]\n{known}", "--exclude-method", "DELETE")
        fuzz(server, "", *([] if thorough else ["--include-path-regex", "_id"]))
        assert '"level": "error"' not in server.log()
