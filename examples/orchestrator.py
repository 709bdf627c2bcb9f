"""Grants to two agents, delegates, renews, has a person approve, commits and revokes.

Run it in a project with `src` and `docs`, with a broker running and LEASEFS_HOME set.
docs/api.md shows how to make the `leasefs.v1` modules.
"""

import os
import subprocess
import uuid

import grpc  # type: ignore
from leasefs.v1 import broker_pb2 as v1  # type: ignore
from leasefs.v1.broker_pb2_grpc import BrokerStub  # type: ignore


def connect(socket: str) -> BrokerStub:
    address = f"unix://{os.environ['LEASEFS_HOME']}/{socket}"
    # By default grpcio sends the socket's path as the host name, which is no valid one.
    options = [("grpc.default_authority", "localhost")]
    return BrokerStub(grpc.insecure_channel(address, options))


def manifest(agent: str, rules: str) -> v1.ManifestFile:
    top = f"version = 1\nagent = '{agent}'\nworkflow = 'demo'\nlease = '60s'"
    text = f"{top}\n[[mount]]\nread = ['**']\n{rules}"
    return v1.ManifestFile(name=agent, text=text)


def grant(broker: BrokerStub, task: str, rules: str) -> str:
    request = v1.GrantRequest(
        task=task, manifest=manifest(task, rules), directory=os.getcwd()
    )
    # Sent again with the same key, it gets the same token.
    key = [("idempotency-key", str(uuid.uuid4()))]
    return str(broker.Grant(request, metadata=key).token)


def run(token: str, script: str) -> None:
    """Stands in for an agent. The token goes by pipe, so no other process sees it."""
    command = ["leasefs", "run", "--token-file", "/dev/stdin", "--", "sh", "-ec"]
    subprocess.run([*command, script], input=token, text=True, check=True)


def commit(broker: BrokerStub, task: str) -> None:
    selection = v1.Selection(task=task)
    request = v1.CommitRequest(selection=selection)
    response = broker.Commit(request)
    if response.outcome == v1.COMMIT_OUTCOME_APPROVAL_NEEDED:
        approve = input(f"{task}: {response.reason}. Approve? [y/N]\n").strip() == "y"
        answer = v1.AnswerRequest(
            selection=selection, digest=response.changes.digest, approve=approve
        )
        # Only the control socket takes a person's answer.
        connect("control.sock").Answer(answer)
        response = broker.Commit(request)
    print(f"{task}: {v1.CommitOutcome.Name(response.outcome)}")


def main() -> None:
    broker = connect("orchestrator.sock")
    coder = grant(broker, "coder", "write = ['src']\nreview = ['src/lib.py']")
    writer = grant(broker, "writer", "write = ['docs']")
    delegation = v1.DelegateRequest(
        token=coder,
        name="tests",
        manifest=manifest("tester", "write = ['src/tests']"),
        expires_in_ms=600_000,
    )
    tester = broker.Delegate(delegation).token

    workflow = v1.Target(workflow="demo")
    for token, script in [
        (coder, "echo 'ANSWER = 42' >src/lib.py"),
        (tester, "mkdir -p src/tests; echo 'import lib' >src/tests/test_lib.py"),
        (writer, "echo '# Guide' >docs/guide.md"),
    ]:
        run(token, script)
        # For work that outlasts a lease, renew from a timer.
        broker.Renew(v1.RenewRequest(target=workflow))
    for task in ["writer", "coder.tests", "coder"]:
        commit(broker, task)
    revoked = broker.Revoke(v1.RevokeRequest(target=workflow)).tasks
    print("revoked", ", ".join(task.name for task in revoked))


if __name__ == "__main__":
    main()
