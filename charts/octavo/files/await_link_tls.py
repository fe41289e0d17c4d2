"""Waits until every engine has a TLS port. Arguments: the folder of a service account, and the engines' Service.

A gateway that uses TLS cannot reach the other engines, so the old gateways must serve until then.
"""

import http.client
import json
import os
import ssl
import sys
import time
from pathlib import Path

account = Path(sys.argv[1])


def plain_engines() -> list[str]:
    api = http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=5,
        context=ssl.create_default_context(cafile=account / "ca.crt"),
    )
    path = f"/apis/discovery.k8s.io/v1/namespaces/{(account / 'namespace').read_text()}/endpointslices"
    headers = {"Authorization": f"Bearer {(account / 'token').read_text()}"}
    api.request("GET", f"{path}?labelSelector=kubernetes.io/service-name={sys.argv[2]}", headers=headers)
    reply = api.getresponse()
    if reply.status != 200:
        raise OSError(f"{reply.status} {reply.reason}")
    return sorted(
        endpoint["addresses"][0]
        for item in json.load(reply)["items"]
        if not any(port.get("name") == "grpc-tls" for port in item.get("ports") or ())
        for endpoint in item.get("endpoints") or ()
        if not endpoint["conditions"].get("terminating")
    )


awaited: list[str] = []
while True:
    # With no answer the last one stands, which at first is to go on: a service mesh may cut an init container off.
    try:
        if (found := plain_engines()) != awaited:
            print("engines with no TLS port yet:", *found or ["none"], flush=True)
        awaited = found
    except (OSError, ValueError, http.client.HTTPException) as error:
        print("cannot list the engines:", error, flush=True)
    if not awaited:
        break
    time.sleep(1)
