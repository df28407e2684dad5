"""Helm and kubectl, and a real API server for them. It has no node, so it runs no pod."""

import os
import subprocess
from pathlib import Path

import trustme
import yaml

from .helpers import free_port, until, write

DEPLOY = Path(__file__).parent.parent.parent / "deploy"


def tool(*command, input=None, env=None, check=True):
    done = subprocess.run(
        list(map(str, command)),
        input=input,
        env=os.environ | {"KUBECONFIG": os.devnull} | (env or {}),
        capture_output=True,
        text=True,
    )
    assert not (check and done.returncode), done.stderr
    return done


def documents(done):
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def render(*flags, **values):
    command = "helm", "template", "shelf", DEPLOY / "chart", *flags, "--values", "-"
    return documents(tool(*command, input=yaml.safe_dump(values)))


def find(objects, kind, name=None):
    [found] = (o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"]))
    return found


class ApiServer:
    """Its namespace admits only pods that meet the "restricted" Pod Security Standard."""

    def __init__(self, folder):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, authority = free_port(), trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        files = {"ca": authority.cert_pem.bytes(), "key": issued.private_key_pem.bytes()}
        files |= {"cert": issued.cert_chain_pems[0].bytes(), "config": yaml.safe_dump(config)}
        write(folder, files | {"tokens": "test,test,1,system:masters"})
        self._env = {"KUBECONFIG": f"{folder}/config", "KUBECACHEDIR": f"{folder}/cache"}
        commands = [
            f"etcd --listen-client-urls {etcd} --advertise-client-urls {etcd}"
            f" --listen-peer-urls {peer} --unsafe-no-fsync",
            f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --secure-port {port}"
            " --advertise-address 192.0.2.1 --endpoint-reconciler-type none"
            " --tls-cert-file cert --tls-private-key-file key --token-auth-file tokens"
            " --service-account-key-file key --service-account-signing-key-file key"
            " --service-account-issuer test --service-cluster-ip-range 10.0.0.0/24"
            " --disable-admission-plugins ServiceAccount",  # No controller makes the default one.
        ]
        with (folder / "log").open("w") as log:
            self._processes = [
                subprocess.Popen(command.split(), cwd=folder, stderr=log) for command in commands
            ]

    def start(self):
        label = "pod-security.kubernetes.io/enforce=restricted"
        command = "kubectl", "label", "--overwrite", "namespace", "default", label
        until(lambda: not self.run(*command, check=False).returncode, seconds=90)
        return self

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def run(self, *command, **options):
        return tool(*command, env=self._env, **options)

    def admit(self, objects, check=True):
        """Also a pod of each workload, since only pods are held to the standard."""
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "spec": o["spec"]["template"]["spec"]}
            | {"metadata": {"name": o["metadata"]["name"]}}
            for o in objects
            if "template" in o.get("spec", ())
        ]
        command = "kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f -"
        return self.run(*command.split(), input=yaml.safe_dump_all(objects + pods), check=check)
