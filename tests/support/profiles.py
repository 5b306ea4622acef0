"""A made-up host under a user's own profiles."""

from probes.observer import Observer
from probes.root import HostRoot
from probes.vendors import load_profiles
from tests.support.allocation import KUBELET
from tests.support.host import parse_config


class OwnProfiles:
    def __init__(self, host, *texts):
        self.host = host
        files = [host.root.parent / f"profile-{number}.yaml" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        self.profiles = load_profiles(files)

    def state(self, config="", **situation):
        facts = Observer(HostRoot.open(self.host.root), self.profiles, parse_config(config).vendors).observe()
        situation = {"kubelet": KUBELET, "cdi_directory": "/run/cdi", "profiles": self.profiles, **situation}
        return self.host.decide(config, facts=facts, **situation).state
