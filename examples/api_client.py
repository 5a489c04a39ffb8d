#!/usr/bin/env python3
"""Submits a command as a job through the gRPC API, and prints the job's events until it ends.

Usage: api_client.py SOCKET COMMAND. docs/api.md says how to generate the modules that it imports.
"""

import os
import sys

import grpc
from muster import api_pb2_grpc, audit_pb2, command_pb2, job_pb2


def submit(client: api_pb2_grpc.ClientStub, command: str) -> int:
    spec = job_pb2.JobSpec(name="from-api", work_dir=os.getcwdb(), time_limit_minutes=5)
    variables = [name + b"=" + value for name, value in os.environb.items()]
    payload = job_pb2.Payload(
        script=os.fsencode(f"#!/bin/sh\n{command}\n"),
        environment=job_pb2.Environment(variables=variables, umask=0o022),
    )
    request = command_pb2.Submit(spec=spec, payload=payload)
    reply = client.Execute(command_pb2.Command(request_id=os.urandom(16), submit=request))
    if reply.HasField("refused"):
        sys.exit(f"refused: {reply.refused}")
    return int(reply.submitted.job)


def follow(client: api_pb2_grpc.ClientStub, job: int) -> None:
    for page in client.Events(audit_pb2.EventsQuery(jobs=[job], follow=True)):
        for logged in page.events:
            print(job, logged.kind)
            if logged.kind == "job_ended" and not logged.event.job_ended.requeue:
                return


def main(socket: str, command: str) -> None:
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:
        client = api_pb2_grpc.ClientStub(channel)
        follow(client, submit(client, command))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
